"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("devices/cpu/native")


class BuildKernels(build_ext):
    """Compiles the instruction sets side by side."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_one(source: str, options: dict) -> list[str]:
            # With this pass, GCC keeps some of AVX2's sums in memory.
            more = ["-fno-tree-ter"] if Path(source).stem == "avx2" and self._is_gcc() else []
            return compile_files([source], **options | {"extra_postargs": options["extra_postargs"] + more})

        def compile_all(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return [
                    path for paths in pool.map(lambda source: compile_one(source, options), sources) for path in paths
                ]

        self.compiler.compile = compile_all
        super().build_extensions()

    def _is_gcc(self) -> bool:
        said = subprocess.getoutput(subprocess.list2cmdline([self.compiler.compiler_cxx[0], "--version"]))
        return "Free Software Foundation" in said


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
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
