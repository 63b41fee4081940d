"""NVIDIA GPUs and their Triton kernels."""
