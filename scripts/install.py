"""`make install`: builds a virtual environment with vlm in it. It needs only the standard library."""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--dev", action="store_true", help="add the development tools")
    parser.add_argument("--torch-index", default="", help="the package index to take torch from")
    arguments = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (this script is what finds out)
        sys.exit("vlm needs Python 3.11 or later. Name one: make install PYTHON=python3.12")

    environment = arguments.environment.resolve()
    if not (environment / "bin/pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    on_ascend = is_ascend_host()
    if on_ascend:
        pins = keep_system_torch(next(environment.glob("lib/python*/site-packages")), pins)
    constraints = environment / "constraints.txt"
    constraints.write_text("\n".join(pins) + "\n")

    def pip(*words: str) -> None:
        command = [str(environment / "bin/python"), "-m", "pip", "install", *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if done.returncode:
            sys.exit(f"{done.stdout}\nThe install failed; pip says why above.")

    print(f"Installing into {arguments.environment}. The first time takes a few minutes.", flush=True)
    if arguments.torch_index and not on_ascend:
        torch = next(pin for pin in pins if pin.startswith("torch=="))
        pip("--force-reinstall", "--no-deps", "--index-url", arguments.torch_index, torch)
    extras = "parquet,dev" if arguments.dev else "parquet"
    pip("--constraint", str(constraints), "--editable", f"{ROOT}[{extras}]")


if __name__ == "__main__":
    main()
