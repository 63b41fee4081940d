"""Apple GPUs, and the Metal kernel for their decode steps."""
