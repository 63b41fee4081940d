"""Ways to drive engines."""
