"""Says whether two texts are the same value: as words, as amounts or as dates."""

import datetime
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from vlm.core.errors import InputError
from vlm.core.notices import warn_once
from vlm.core.numbers import ungrouped
from vlm.inputs.cells import CellError, Shown

# The currencies that each sign may stand for.
_CURRENCIES = {"$": "usd cad aud nzd sgd hkd mxn", "€": "eur", "£": "gbp", "¥": "jpy cny rmb", "₹": "inr", "₩": "krw"}
_CURRENCIES |= {"元": "cny rmb", "円": "jpy", "kr": "sek nok dkk", "zł": "pln", "r$": "brl", "us$": "usd", "chf": "chf"}
_UNITS = {sign: set(codes.split()) for sign, codes in _CURRENCIES.items()} | {"%": {"%"}}
_UNITS |= {code: {code} for codes in _UNITS.values() for code in codes}
_UNIT = "|".join(map(re.escape, _UNITS))
_AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<before>{_UNIT})? ?(?P<inner>-)?(?P<number>\.?\d(?:[\d,.' ]*\d)?)"
    rf"(?P<power>e[-+]\d{{1,3}})? ?(?P<after>{_UNIT})?(?(open)\)|(?P<last>-)?)"
)
_DATES = ("%Y %m %d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%Y %b %d")
_NUMBERED_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")


@dataclass(frozen=True)
class Tolerance:
    """How far an amount may be from the expected one: by so much, or by a share of it."""

    amount: Decimal = Decimal()
    is_share: bool = False

    @classmethod
    def of(cls, text: str) -> "Tolerance":
        if not (found := re.fullmatch(r" *(\d*[.,]?\d+) *(%?) *", text)):
            raise InputError(f"--tolerance '{text}' should be a number or a share, such as 0.01 or 2%.")
        return cls(Decimal(found[1].replace(",", ".")) / (100 if found[2] else 1), bool(found[2]))

    def allows(self, answer: Decimal, expected: Decimal) -> bool:
        return abs(answer - expected) <= self.amount * (abs(expected) if self.is_share else 1)


def plain(value: Any) -> str:
    """Returns a value as text, in one Unicode form and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", "" if value is None else str(value)).split())


def is_label(value: Any) -> bool:
    """Says whether a cell holds an expected answer. A missing one may be written as NaN."""
    is_nan = (
        value.strip() in ("NaN", "nan") if isinstance(value, str) else isinstance(value, float) and math.isnan(value)
    )
    return bool(plain(value)) and value not in ([], "[]") and not is_nan and not isinstance(value, CellError)


def likeness(answer: Any, expected: Any) -> float:
    """Returns one less the normalised edit distance, or 0 if that is half or more, as ANLS counts it."""
    from rapidfuzz.distance import Levenshtein

    score = Levenshtein.normalized_similarity(plain(answer).lower(), plain(expected).lower())
    return score if score > 0.5 else 0


def is_same_value(answer: Any, expected: Any, tolerance: Tolerance = Tolerance()) -> bool:
    if isinstance(expected, Shown) and is_same_value(answer, expected.value, tolerance):
        return True
    ours, theirs = _folded(answer), _folded(expected)
    if ours == theirs:
        return True
    if (one := _amount(ours)) and (other := _amount(theirs)):
        return _is_same_amount(*one, *other, tolerance)
    dates, due = _dates(ours), _dates(theirs)
    if dates & due and len(dates) != len(due):
        unclear = ours if len(dates) > 1 else theirs
        warn_once(f"The date {unclear} could have its day or its month first, so it counts as wrong. Use YYYY-MM-DD.")
    return bool(dates) and dates == due


def _folded(value: Any) -> str:
    """Leaves out letter case, width and a closing full stop. Raised digits and fractions stay: 2² is not 22."""
    letters = (c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in plain(value))
    text = plain("".join(letters).casefold()).translate({0x2212: "-", 0x2019: "'"})
    return text.removesuffix(".").removesuffix("。")


def _amount(text: str) -> tuple[Decimal, set[str]] | None:
    """Returns a number and the units that it may be in. One with a leading zero is a code, and no number."""
    if not (found := _AMOUNT.fullmatch(text)) or not (number := ungrouped(re.sub(r"^\.", "0.", found["number"]))):
        return None
    is_negative = found["open"] or "-" in (found["sign"], found["inner"], found["last"])
    value = Decimal(number + (found["power"] or ""))
    return value.copy_negate() if is_negative else value, _UNITS.get(found["after"] or found["before"], set())


def _is_same_amount(value: Decimal, units: set[str], due: Decimal, due_units: set[str], tolerance: Tolerance) -> bool:
    if units and due_units:
        return tolerance.allows(value, due) and bool(units & due_units)
    as_shares = (amount / 100 if own == {"%"} else amount for amount, own in ((value, units), (due, due_units)))
    return tolerance.allows(value, due) or tolerance.allows(*as_shares)


def _dates(text: str) -> set[datetime.date]:
    """Returns each day that the text could name."""
    days = set()
    if found := _NUMBERED_DATE.fullmatch(text):
        first, second, year = int(found[1]), int(found[3]), int(found[4])
        for day, month in [(first, second), (second, first)][: 1 if found[2] == "." else 2]:
            with suppress(ValueError):
                days.add(datetime.date(year, month, day))
        return days
    words = re.sub(r"[t ]00:00(:00)?$|(?<=\d)(st|nd|rd|th)\b|\bof\b|(?<=sep)t\b", "", text)
    for form in _DATES if re.search(r"\d{4}", text) and len(text) < 40 else ():
        with suppress(ValueError):
            days.add(datetime.datetime.strptime(" ".join(re.sub("[-/.,年月日]", " ", words).split()), form).date())
    return days
