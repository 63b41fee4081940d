"""Models written here, over the kernels of a device, from config.json and the names of their tensors."""
