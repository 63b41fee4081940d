"""The CPU and its compiled kernels."""
