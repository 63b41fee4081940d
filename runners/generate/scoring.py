"""Compares answers with the expected ones: --expect."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vlm.core.text import count
from vlm.runners.generate.values import Tolerance, is_same_value, likeness, plain

Expected = dict[str, Any]  # by column. A row that has no label has none


def score(row: dict[str, Any], expected: Expected, tolerance: Tolerance) -> dict[str, Any]:
    """Returns `correct`, which is None if nothing is expected, and any `wrong_fields`. A failed row is wrong."""
    if not expected:
        return {"correct": None}
    if "json" not in row:
        return {"correct": not row["error"] and all(_is_same(row["text"], due, tolerance) for due in expected.values())}
    wrong = [path for field in _fields(row["json"], expected) for path in _wrong(*field, tolerance, row)]
    return {"correct": not wrong} | ({"wrong_fields": wrong} if wrong else {})


def _fields(answer: Any, expected: Expected) -> Iterator[tuple[str, Any, Any]]:
    """Yields each field's name, answer and expected value. A column is named after a field, or else has them all."""
    own = {name.lower(): value for name, value in answer.items()} if isinstance(answer, dict) else {}
    for column, value in expected.items():
        if column not in own and isinstance(whole := _parsed(value), dict):
            yield from ((name, own.get(name.lower()), item) for name, item in whole.items())
        else:
            yield column, own.get(column) if own else answer, value


def _wrong(path: str, answer: Any, expected: Any, tolerance: Tolerance, row: dict[str, Any]) -> Iterator[str]:
    """Yields the innermost paths at which the two differ, as in items.2.price."""
    due = _parsed(expected)
    if isinstance(answer, dict) and isinstance(due, dict):
        inner = [(name, answer.get(name), value) for name, value in due.items()]
    elif isinstance(answer, list) and isinstance(due, list) and len(answer) == len(due):
        inner = list(zip(range(len(due)), answer, due, strict=True))
    else:
        yield from (
            [path]
            if row["json"] is None or isinstance(answer, dict | list) or not _is_same(answer, expected, tolerance)
            else ()
        )
        return
    for name, *pair in inner:
        yield from _wrong(f"{path}.{name}", pair[0], pair[1], tolerance, row)


def _parsed(value: Any) -> Any:
    """Reads a list or an object that a cell holds as text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_same(answer: Any, expected: Any, tolerance: Tolerance) -> bool:
    return any(is_same_value(answer, accepted, tolerance) for accepted in _accepted(expected))


def _accepted(expected: Any) -> list[Any]:
    """Returns the answers that count as right. Where one value is due, a list gives several."""
    parsed = _parsed(expected)
    return [*parsed, expected] if isinstance(parsed, list) else [expected]


class Tally:
    """A job's accuracy: in all, and by label, by field or by character."""

    def __init__(self, labels: list[str] | None, tolerance: Tolerance) -> None:
        self._labels, self._tolerance, self._outcomes = labels, tolerance, Counter[bool | None]()
        self._confusion, self._fields = Counter[tuple[str, str]](), Counter[tuple[str, bool]]()
        self._edits = self._letters = 0
        self._likeness, self._compared = 0.0, 0
        self._groups: dict[str, Tally] = {}

    def add(self, row: dict[str, Any], expected: Expected, group: str | None = None) -> None:
        self._outcomes[score(row, expected, self._tolerance)["correct"]] += 1
        if expected:
            self._add(row, expected)
        if expected and group is not None:
            self._groups.setdefault(group, Tally(self._labels, self._tolerance)).add(row, expected)

    @property
    def accuracy(self) -> float | None:
        scored = self._outcomes[True] + self._outcomes[False]
        return self._outcomes[True] / scored if scored else None

    def summary(self) -> str:
        if self.accuracy is None:
            return "No row has an expected answer."
        right, unlabelled = self._outcomes[True], self._outcomes[None]
        text = f"Accuracy {self.accuracy:.1%} ({right:,} of {right + self._outcomes[False]:,})"
        text += f", character error rate {self._edits / self._letters:.1%}" if self._letters else ""
        text += f", ANLS {self._likeness / self._compared:.3f}" if self._compared else ""
        return text + (f"; {count(unlabelled, 'row')} had no expected answer." if unlabelled else ".")

    def tables(self, by: str | None) -> list[list[list[str]]]:
        """Returns the confusion table or the accuracy of each field, and that of each group. Each has a header."""
        groups = [[name or "(empty)", *own._cells()] for name, own in sorted(self._groups.items())]
        header = [by or "", "right", "wrong", "accuracy", *["ANLS"] * bool(self._compared)]
        return list(filter(None, (self._details(), groups and [header, *groups])))

    def _cells(self) -> list[str]:
        likeness = [f"{self._likeness / self._compared:.3f}"] if self._compared else []
        return [str(self._outcomes[True]), str(self._outcomes[False]), f"{self.accuracy:.1%}", *likeness]

    def _compare(self, answer: Any, expected: Any, is_right: bool) -> None:
        self._likeness += 1 if is_right else max(likeness(answer, due) for due in _accepted(expected))
        self._compared += 1

    def _details(self) -> list[list[str]]:
        if self._confusion:
            return list(self._confusion_table())
        names = dict.fromkeys(name for name, _ in self._fields)
        counts = ((name, self._fields[name, True], self._fields[name, False]) for name in names)
        rows = [[name, str(right), str(wrong), f"{right / (right + wrong):.1%}"] for name, right, wrong in counts]
        return [["field", "right", "wrong", "accuracy"], *rows] if rows else []

    def _add(self, row: dict[str, Any], expected: Expected) -> None:
        if "json" in row:
            for name, answer, due in _fields(row["json"], expected):
                is_right = not list(_wrong(name, answer, due, self._tolerance, row))
                self._fields[name, is_right] += 1
                self._compare(answer, due, is_right)
            return
        accepted, answer = _accepted(next(iter(expected.values()))), plain(row["text"])
        if self._labels:
            wanted = next((each for each in accepted if is_same_value(answer, each)), accepted[0])
            label = next((label for label in self._labels if is_same_value(label, wanted)), plain(wanted))
            self._confusion[label, "(failed)" if row["error"] else str(row["text"]).strip()] += 1
        else:
            from rapidfuzz.distance import Levenshtein

            edits, letters = min((Levenshtein.distance(text, answer), len(text)) for text in map(plain, accepted))
            self._edits, self._letters = self._edits + edits, self._letters + letters
            self._compare(
                answer,
                due := next(iter(expected.values())),
                not row["error"] and _is_same(answer, due, self._tolerance),
            )

    def _confusion_table(self) -> Iterator[list[str]]:
        order = {label: place for place, label in enumerate(self._labels or ())}
        expected, answered = (
            sorted(set(side), key=lambda label: (order.get(label, len(order)), label))
            for side in zip(*self._confusion, strict=True)
        )
        yield ["expected \\ answered", *answered]
        for label in expected:
            yield [label, *(str(self._confusion[label, answer]) for answer in answered)]
