"""`make install`: builds a virtual environment with vlm in it. It needs only the standard library."""

import argparse
import ast
import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_UV_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "find-links": "UV_FIND_LINKS", "cert": "SSL_CERT_FILE"}
_UV_VARIABLES |= {"extra-index-url": "UV_EXTRA_INDEX_URL", "trusted-host": "UV_INSECURE_HOST", "proxy": "ALL_PROXY"}


def is_ascend_host() -> bool:
    return bool(_installed("torch-npu") or shutil.which("npu-smi") or Path("/usr/local/Ascend").is_dir())


def _installed(name: str) -> importlib.metadata.Distribution | None:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def keep_system_torch(site_packages: Path, pins: list[str]) -> list[str]:
    """torch-npu works with one build of torch only, and PyPI's is a CUDA build that breaks it."""
    torch = _installed("torch")
    if torch is None:
        sys.exit(
            f"This is an Ascend host, and {sys.executable} has no torch. Install the CPU build of torch and its "
            "torch-npu first, or name a Python that has them: make install PYTHON=..."
        )
    folders = {str(package.locate_file("")) for package in (torch, _installed("torch-npu")) if package}
    (site_packages / "system-torch.pth").write_text("".join(f"{folder}\n" for folder in sorted(folders)))
    return [f"torch=={torch.version}" if pin.startswith("torch==") else pin for pin in pins]


def run(*command: object, variables: dict[str, str] | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, env=variables, cwd=ROOT)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThe install failed; the cause is above.")
    return done.stdout


def like_pip(pip: list[object]) -> dict[str, str]:
    """Returns an environment in which uv looks for packages where pip would, as behind a mirror."""
    given = dict(line.split("=", 1) for line in run(*pip, "config", "list").splitlines())
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_HTTP_TIMEOUT": "300"}  # pip's own strategy
    for section in ("global", "install", ":env:"):
        for name, variable in _UV_VARIABLES.items():
            if value := given.get(f"{section}.{name}"):
                variables[variable] = ("," if name == "find-links" else " ").join(ast.literal_eval(value).split())
    return variables | dict(os.environ)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--dev", action="store_true", help="add the development tools")
    parser.add_argument("--torch-index", default="", help="the package index to take torch from")
    arguments = parser.parse_args()

    environment = arguments.environment.resolve()
    print(f"Installing into {arguments.environment}.", flush=True)
    if not (environment / "bin/pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    if on_ascend := is_ascend_host():
        pins = keep_system_torch(next(environment.glob("lib/python*/site-packages")), pins)
    (constraints := environment / "constraints.txt").write_text("\n".join(pins) + "\n")
    python, extras = environment / "bin/python", ["parquet", "dev"] if arguments.dev else ["parquet"]
    pip: list[object] = [python, "-m", "pip"]
    if on_ascend:  # uv would not see the system's torch, and would install another
        run(*pip, "install", "--constraint", constraints, "--editable", f".[{','.join(extras)}]")
        return
    if not (environment / "bin/uv").exists():
        run(*pip, "install", "--no-compile", "--constraint", constraints, "uv")
    variables = like_pip(pip)

    def install(*words: object) -> None:
        run(
            environment / "bin/uv", "pip", "install", "--python", python, "-c", constraints, *words, variables=variables
        )

    def dependencies() -> None:
        if arguments.torch_index:
            torch = next(pin for pin in pins if pin.startswith("torch=="))
            run(*pip, "install", "--no-compile", "--force-reinstall", "--no-deps", "-i", arguments.torch_index, torch)
        install("-r", "pyproject.toml", *(f"--extra={extra}" for extra in extras))

    import tomllib

    install(*tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"])
    with ThreadPoolExecutor() as pool:  # the kernels compile into their cache while the packages download
        downloading = pool.submit(dependencies)
        run(python, "setup.py", "--quiet", "build_ext")
        downloading.result()
    install("--no-deps", "--no-build-isolation", "--reinstall-package", "vlm-launcher", "--editable", ".")


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this script is what finds out)
        sys.exit("vlm needs Python 3.11 or later. Name one: make install PYTHON=python3.12")
    main()
