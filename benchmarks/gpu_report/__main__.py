"""Runs each part of the report in its own process, and rewrites the page as their results come.

It needs only the standard library: where vlm is not installed, it installs it from this checkout and build/wheels.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
_TARGETS = "Targets"
_TARGETS_HEADER = "| Case | Measured | Floor on this card | Target on an H100 | Card busy |\n|---|---|---|---|---|\n"
_LOG_LINES = 60


@dataclass
class Part:
    """One process. What it prints goes under its heading: as Markdown, or with `is_log` as the end of a log."""

    name: str
    heading: str
    command: list[str]
    is_log: bool = False
    outcome: str = "not started"


def stages(scratch: Path) -> list[tuple[int, list[Part]]]:
    """Returns the parts that run together, each group with its share of the time. Timed parts run alone."""

    def own(module: str, name: str, heading: str) -> Part:
        return Part(name, heading, ["-m", f"benchmarks.gpu_report.{module}", name, str(scratch)])

    doctor = ["-m", "vlm", "doctor", "--devices", "cuda", "--only", "kernels", "--only", "family"]
    tests = ["-m", "pytest", "-v", "--tb=line", "-p", "no:cacheprovider", "tests/devices/test_accelerators.py"]
    untimed = [Part("doctor", "vlm doctor", doctor, True), Part("tests", "Device tests", tests, True)]
    untimed += [own("kernels", f"compile-{mode}", "Kernels") for mode in ("int4", "w8a8", "fp8")]
    shares = {"engine": 65, "start": 20, "server": 45, "folder": 50, "fp8": 55, "int4": 55}
    return [
        (160, [*untimed, own("cases", "weights", "Model")]),
        (70, [own("kernels", "kernels", "Kernels")]),
        *((share, [own("cases", name, _TARGETS)]) for name, share in shares.items()),
    ]


class Report:
    """The parts' output so far, as report.md and log.txt."""

    def __init__(self, folder: Path, scratch: Path, parts: list[Part], title: str) -> None:
        self._folder, self._scratch, self._parts, self._title = folder, scratch, parts, title
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, parts: list[Part], seconds: float, environment: dict[str, str]) -> None:
        started, running = time.monotonic(), {}
        try:
            for part in parts:
                with self._path(part, "out").open("w") as out, self._path(part, "err").open("w") as err:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
                    command = [sys.executable, *part.command]
                    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
                running[process], part.outcome = part, "running"
            while running:
                time.sleep(0.25)
                spent = time.monotonic() - started
                for process in [process for process in running if process.poll() is not None or spent > seconds]:
                    part = running.pop(process)
                    part.outcome = f"{self._ending(part, process.returncode)}, after {spent:.0f} s"
                    _kill(process)
                    print(f"{part.name}: {part.outcome}", flush=True)
                self.write()
        finally:
            for process in running:
                _kill(process)

    def write(self) -> None:
        sections = {"Model": "", _TARGETS: _TARGETS_HEADER, "Largest kernels": self._read(self._scratch / "profile.md")}
        for part in reversed(self._parts):
            sections.setdefault(part.heading, "")
        for part in self._parts:
            text = self._read(self._path(part, "out"))
            lines = [line for line in text.splitlines() if " PASSED " not in line]
            sections[part.heading] += "\n".join(["```", *lines[-_LOG_LINES:], "```\n"]) if part.is_log else text
        sections["The options' times"] = f"```\n{self._read(self._scratch / 'options.txt')}```\n"
        sections["Parts"] = "".join(f"- {part.name}: {part.outcome}\n" for part in self._parts)
        page = "".join(f"\n## {heading}\n\n{text}" for heading, text in sections.items())
        (self._folder / "report.md").write_text(f"# {self._title}\n{page}")
        paths = (self._path(part, ending) for part in self._parts for ending in ("out", "err"))
        (self._folder / "log.txt").write_text("".join(f"== {path.name}\n{self._read(path)}" for path in paths))

    def _ending(self, part: Part, code: int | None) -> str:
        if code is None:
            return "stopped at its time limit"
        last = self._read(self._path(part, "err")).strip().splitlines()[-1:]
        return f"failed with exit {code} ({''.join(last)[:200] or 'see above'})" if code else "done"

    def _path(self, part: Part, ending: str) -> Path:
        return self._scratch / f"{part.name}.{ending}"

    @staticmethod
    def _read(path: Path) -> str:
        return path.read_text(errors="replace") if path.exists() else ""


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends a part with all that it started, since a server that was left would hold the card's memory."""
    with suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)  # pytest then says why its tests failed
        process.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _install(site: Path) -> None:
    wheels = map(str, (ROOT / "build/wheels").glob("*.whl"))
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", str(site)]
    # The CPU's kernels would take a minute to compile, and the tests need only its reference ones.
    without_compiler = os.environ | {"CC": "false", "CXX": "false"}
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, ROOT, *wheels], env=without_compiler, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-report", help="the folder for the page")
    parser.add_argument("--seconds", type=float, default=520, help="the time for all parts together")
    parser.add_argument("--only", action="append", metavar="PART", help="run this part, and the weights; repeatable")
    parser.add_argument("--simulate", action="store_true", help="rehearse at tiny sizes, on a simulated card")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts end too
    deadline = time.monotonic() + arguments.seconds
    with TemporaryDirectory(prefix="vlm-") as name:
        scratch, paths = Path(name), [str(ROOT)]
        if not importlib.util.find_spec("vlm"):
            _install(scratch / "site")
            paths.insert(0, str(scratch / "site"))
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": name}
        environment |= {"TEST_DEVICE": "cuda:0", "XDG_CACHE_HOME": str(scratch / "cache")}  # nothing is remembered
        if arguments.simulate:
            paths.append(str(ROOT / "tests/support/simulated_card"))
            environment |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "VLM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        chosen = arguments.only and {"weights", *arguments.only}
        planned = ((share, [p for p in parts if not chosen or p.name in chosen]) for share, parts in stages(scratch))
        left = [(share, parts) for share, parts in planned if parts]
        every = [part for _, parts in left for part in parts]
        if unknown := set(arguments.only or ()) - {part.name for part in every}:
            parser.error(f"there is no part '{min(unknown)}'")
        title = "A rehearsal on a simulated card: its times mean nothing" if arguments.simulate else "GPU report"
        report = Report(arguments.output, scratch, every, title)
        while left:
            seconds = (deadline - time.monotonic()) * left[0][0] / sum(share for share, _ in left)
            report.run(left.pop(0)[1], seconds, environment)
    print(f"The page is {arguments.output / 'report.md'}.")
    return int(not all(part.outcome.startswith("done") for part in every))


if __name__ == "__main__":
    sys.exit(main())
