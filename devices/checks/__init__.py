"""The start-up check, which proves an accelerator's operations right, times them, and remembers the winners."""
