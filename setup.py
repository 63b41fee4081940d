"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import hashlib
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("devices/cpu/native")
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
CACHE = Path(os.environ.get("KERNEL_CACHE_DIR") or USER_CACHE / "vlm/kernels")

# Only the multiply-adds that the source spells out are fused, so rounding is the same in every tile shape.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


class BuildKernels(build_ext):
    """Compiles the instruction sets side by side, unless the cache has them from the same source and compiler."""

    def build_extensions(self) -> None:
        compiler, compile_files = self.compiler, self.compiler.compile
        about = subprocess.getoutput(subprocess.list2cmdline([compiler.compiler_cxx[0], "--version"]))
        commands = [getattr(compiler, name, None) for name in ("compiler_so", "compiler_so_cxx")]
        content = [path.read_bytes() for path in sorted(SOURCES.iterdir())]

        def compile_one(source: str, options: dict) -> str:
            # With this pass, GCC keeps some of AVX2's sums in memory.
            is_spoilt = Path(source).stem == "avx2" and "Free Software Foundation" in about
            flags = options["extra_postargs"] + ["-fno-tree-ter"] * is_spoilt
            identity = repr((source, content, about, commands, flags, options["include_dirs"], platform.machine()))
            cached = CACHE / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.o"
            if cached.is_file():
                return str(cached)
            (made,) = compile_files([source], **options | {"extra_postargs": flags})
            with suppress(OSError):
                CACHE.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(made, cached.with_suffix(f".{os.getpid()}")).replace(cached)
            return made

        def compile_all(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_one(source, options), sources))

        compiler.compile = compile_all
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            "vlm.devices.cpu._native",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS,
            py_limited_api=True,
            # Without a compiler an install still succeeds, on the reference kernels. A wheel for others must not.
            optional=not os.environ.get("REQUIRE_KERNELS"),
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
