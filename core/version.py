def version() -> str:
    from importlib import metadata  # slow to import

    return metadata.version("vlm-launcher")


def versions() -> dict[str, str]:
    """Returns the versions that a bug report needs."""
    import platform
    from importlib import metadata

    names = ("vlm-launcher", "torch", "transformers", "triton", "torch-npu", "flashinfer-python", "flash-attn")
    installed = {package.name: package.version for name in names for package in metadata.distributions(name=name)}
    return installed | {"python": platform.python_version(), "system": platform.platform()}
