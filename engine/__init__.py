"""Schedule, run, record."""
