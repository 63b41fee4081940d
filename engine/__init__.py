"""Continuous batching: the scheduler plans a step, the runner executes it, and the scheduler records the result."""
