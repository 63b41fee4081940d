"""Runs the checks in another process, and starts a new one after any failure.

A wrong kernel can crash its process, hang it, or leave the device unusable to it. This side never imports torch.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

Json = dict[str, Any]

_WORKER = "vlm.runners.doctor.worker"


def run_checks(devices: str, only: list[str], seconds: float) -> Iterator[Json]:
    """Yields the result of each check. Those that `seconds` leave no time for are skipped."""
    deadline, queue = time.monotonic() + seconds, [{"device": devices, "check": "set-up"}]
    with TemporaryDirectory(prefix="vlm-") as scratch:
        worker = None
        try:
            while queue:
                order, started = queue.pop(0), time.monotonic()
                if started >= deadline:
                    yield order | {"status": "skipped", "detail": "No time was left. Raise --time-limit.", "seconds": 0}
                    continue
                worker = worker or _Worker(scratch)
                result = worker.ask(order, deadline - started)
                queue += [one for one in result.pop("next", []) if not only or one["check"].split()[0] in only]
                if result["status"] == "failed" or not worker.is_alive:
                    worker.close()
                    worker = None
                yield order | result | {"seconds": round(time.monotonic() - started, 1)}
        finally:
            if worker:
                worker.close()


class _Worker:
    def __init__(self, scratch: str) -> None:
        self._log = TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        # Its files are in our folder, so that they go even if it is killed.
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": scratch}
        pipes: Json = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen([sys.executable, "-m", _WORKER], env=environment, text=True, **pipes)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, order: Json, seconds: float) -> Json:
        process, timer = self._process, threading.Timer(seconds, self._process.kill)
        assert process.stdin and process.stdout
        timer.daemon, started = True, time.monotonic()
        timer.start()
        with suppress(BrokenPipeError):
            print(json.dumps(order), file=process.stdin, flush=True)
        line = process.stdout.readline()
        timer.cancel()
        if line.endswith("\n"):
            return dict(json.loads(line))
        code, spent = process.wait(), time.monotonic() - started
        if spent >= seconds:
            return {"status": "skipped", "detail": f"Stopped after {spent:.0f} s, at the time limit. It may have hung."}
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        return {"status": "failed", "detail": " ".join([f"Its process {ending}.", *last])}

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._log, self._process:
            pass
