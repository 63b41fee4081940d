"""Finds the rows that differ between two runs of a job."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError
from vlm.inputs.rows import read_records
from vlm.inputs.tables import TableOptions

OUTCOMES = ("worse", "better", "changed", "added", "removed", "same")


@dataclass(frozen=True)
class Answer:
    """What a run made of a row."""

    text: str
    error: str | None
    correct: bool | None

    @property
    def shown(self) -> str:
        return f"(failed: {self.error})" if self.error else self.text

    @property
    def value(self) -> Any:
        """JSON is the same whatever its spacing."""
        with suppress(ValueError, RecursionError):
            return json.loads(self.text) if self.text.startswith(("{", "[")) else self.text
        return self.text


def read_answers(path: Path) -> dict[str, Answer]:
    """Reads a job's output in any format. The rows of one answer's items count once."""
    answers = {}
    for line, fields in read_records(path, str(path), TableOptions()):
        if isinstance(fields, InputError):
            raise InputError(f"{path}:{line}: {fields}")
        if "id" not in fields or "finish_reason" not in fields:
            raise InputError(f"{path}:{line} is not a result row. vlm compare takes two outputs of vlm generate.")
        error, text = fields.get("error"), fields.get("text")
        message = error.get("message") if isinstance(error, dict) else error
        correct = {"true": True, "false": False}.get(str(fields.get("correct")).strip().lower())
        own = "" if text is None else str(text).replace("\r\n", "\n").strip()
        answers[str(fields["id"])] = Answer(own, str(message) if message else None, correct)
    if not answers:
        raise InputError(f"{path} has no rows.")
    return answers


def compare(before: dict[str, Answer], after: dict[str, Answer]) -> Iterator[dict[str, Any]]:
    for row_id in before | after:
        old, new = before.get(row_id), after.get(row_id)
        row = {"id": row_id, "outcome": _outcome(old, new), "before": old and old.shown, "after": new and new.shown}
        if old and new and isinstance(old.value, dict) and isinstance(new.value, dict):
            pairs = ((name, [old.value.get(name), new.value.get(name)]) for name in old.value | new.value)
            row["fields"] = {name: pair for name, pair in pairs if pair[0] != pair[1]}  # type: ignore[assignment]
        yield row


def _outcome(old: Answer | None, new: Answer | None) -> str:
    if not (old and new):
        return "added" if new else "removed"
    if None not in (old.correct, new.correct) and old.correct != new.correct:
        return "better" if new.correct else "worse"
    if bool(old.error) != bool(new.error):
        return "worse" if new.error else "better"
    return "same" if old.value == new.value else "changed"
