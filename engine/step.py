"""The plain data that passes between the scheduler and the model runner in one step."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import Struct

from vlm.core.errors import VlmError
from vlm.core.events import Pooled, TokenLogprobs
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.processor import PreparedRequest


@dataclass(frozen=True, slots=True)
class NewSequence:
    """What the runner needs to know about a sequence that joins the batch, or returns after preemption."""

    id: int
    request: PreparedRequest
    generated: tuple[int, ...]
    seed: str | None
    ending_ids: frozenset[int]  # banned until min_tokens
    needs_every_position: bool


class ScheduledTokens(Struct, frozen=True):
    """Asks for the tokens [start, end) of a sequence. The draft tokens are the last of them."""

    sequence_id: int
    start: int
    end: int
    new_blocks: tuple[int, ...]  # they extend its block table
    new_window_blocks: tuple[int, ...]
    states: tuple[int, int]  # the recurrent state to read, and the one to write
    draft_token_ids: tuple[int, ...]
    encoder_keys: tuple[Hashable, ...]  # of the encoder inputs that these tokens overlap, in order


@dataclass(frozen=True, slots=True)
class ScheduledEncode:
    """Asks for one encoder input's features, to be kept under `key`."""

    key: Hashable
    input: EncoderInput
    request_id: str
    index: int  # among the request's `total` inputs, for its progress
    total: int


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """One step's work. It names only what changed since the last step."""

    released: tuple[int, ...]  # sequences that ended or were preempted
    evicted: tuple[Hashable, ...]  # from the encoder cache
    new: tuple[NewSequence, ...]
    encodes: tuple[ScheduledEncode, ...]
    scheduled: tuple[ScheduledTokens, ...]
    is_decode_only: bool

    @property
    def tokens(self) -> int:
        return sum(one.end - one.start for one in self.scheduled)


class SampledToken(Struct, frozen=True):
    """A token that the sampler chose."""

    token_id: int
    logprobs: TokenLogprobs | None = None


Outcome = SampledToken | Pooled | VlmError


@dataclass
class StepResult:
    """What the runner computed in one step."""

    # By sequence. One that is still in its prompt has none, and each accepted draft token adds one.
    outcomes: dict[int, list[Outcome]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs | None]] = field(default_factory=dict)
    feature_bytes: dict[Hashable, int] = field(default_factory=dict)  # for each of the step's encodes
    disk_hits: int = 0
    seconds: float = 0.0
