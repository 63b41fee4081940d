"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("devices/cpu/native")

setup(
    ext_modules=[
        Extension(
            "vlm.devices.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            # Only the multiply-adds that the source spells out are fused, so rounding is the same in every tile shape.
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,  # without a compiler the install still succeeds, on the reference kernels
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
