"""What the command line asks."""

from dataclasses import dataclass, field
from typing import Any

from vlm.core.requests import Pooling
from vlm.core.sampling import SamplingParams
from vlm.inputs.documents import PageChoice
from vlm.runners.generate.values import Tolerance


@dataclass(frozen=True)
class Question:
    """What the command line asks of every row."""

    text: str | None
    detail: str
    system: str | None
    raw: bool
    params: SamplingParams = field(default_factory=SamplingParams)
    pooling: Pooling | None = None
    truncate: int | None = None
    frames: dict[str, Any] = field(default_factory=dict)  # video settings, for an engine that has its own
    effort: str | None = None  # of a thinking model's reasoning
    expect: tuple[str, ...] = ()  # the columns that have the right answer, in lower case
    settings_from: tuple[str, ...] | None = None  # the only fields that are sampling settings, if a flag has said
    keeps_columns: bool = False
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 (it is frozen)
    by: str | None = None  # the column whose values each get a score
    shows_schema: bool = False  # whether the prompt tells the model a schema's fields
    pages: PageChoice | None = None  # of a PDF that a row names, if each is shown whole
    rows_from: str | None = None  # the list in the answer whose items each get a row of the output
