"""The process that runs the checks. It reads one order from each line, and writes one result for each."""

import json
import logging
import os
import sys
from typing import Any

from vlm.core.errors import VlmError, summary


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _result(order: dict[str, str], warnings: _Warnings) -> dict[str, Any]:
    warnings.messages.clear()
    try:
        from vlm.runners.doctor.checks import run

        result = run(order["device"], order["check"])
    except VlmError as error:
        result = {"status": "failed", "detail": str(error), "exit_code": error.exit_code}
    except Exception as error:
        result = {"status": "failed", "detail": f"{type(error).__name__}: {summary(error)}."}
    messages = list(dict.fromkeys(warnings.messages))
    if result["status"] == "passed" and any("failed its check" in one or "not be recorded" in one for one in messages):
        result["status"] = "failed"  # the answers are right, but only because a slower operation stood in
    return result | {"warnings": messages}


def main() -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # drivers print to stdout too
    logging.getLogger("vlm").addHandler(warnings := _Warnings())
    for line in sys.stdin:
        print(json.dumps(_result(json.loads(line), warnings)), file=results, flush=True)


if __name__ == "__main__":
    main()
