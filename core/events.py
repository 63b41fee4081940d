"""What an engine reports while it works on a request."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct

from vlm.core.boxes import View
from vlm.core.errors import VlmError

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]
LOOP_STOP_REASON = "repetition_detected"  # vLLM's name


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability, and its rank among all tokens."""

    logprob: float
    rank: int
    decoded_token: str
    token_bytes: bytes  # a token may be part of a character


TokenLogprobs = dict[int, Logprob]


class Accepted(Struct, frozen=True, tag=True):
    """The prompt is tokenised and queued."""

    prompt: str | None
    prompt_token_ids: list[int]
    n: int
    view: View | None = None  # if the model can point at the prompt's last image


class Encoding(Struct, frozen=True, tag=True):
    """The vision tower is at work on the prompt: `done` of its `total` tiles or images are ready."""

    done: int
    total: int


class Prefilled(Struct, frozen=True, tag=True):
    """The prompt is computed, and its first token or its pooled states follow."""

    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None
    seconds: float  # since it left the queue
    device: str | None = None


class Pooled(Struct, frozen=True, tag=True):
    """The result of a pooling request."""

    states: Any  # a float32 array, [width] or [tokens, width]


class Token(Struct, frozen=True, tag=True, gc=False):
    """One more token of answer `index`, with the text that became final. It may be empty."""

    index: int
    token_id: int
    text: str
    logprobs: TokenLogprobs | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    probabilities: dict[str, float] | None = None  # of each label, on the last token of a choice


class Finished(Struct, frozen=True, tag=True):
    """The last event of every request."""

    error: VlmError | None = None
    aborted: bool = False


Progress = Accepted | Encoding | Prefilled | Pooled | Token
Event = Progress | Finished
# Called on the engine's thread, so it must be quick.
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class ModelFacts:
    """What a runner may need to know about the model."""

    context: int
    image_marker: str | None  # what stands for an image in a raw prompt; None for a text model
    has_chat_template: bool
    carries_tools: bool
    adapters: tuple[str, ...] = ()  # the names that a request may pick
    calls_in_json: bool = False  # its tool calls are JSON in <tool_call> tags
    scores_pairs: bool = False  # it is a cross-encoder
    generates: bool = True
    thinks: bool = False
    model_type: str = ""


@dataclass(frozen=True)
class EngineFacts:
    """How one replica runs the model."""

    description: str  # the route, kernels and dtype
    precision: str  # the narrowest type that weights or activations are rounded to
    hardware: str
    operations: dict[str, str]
    context: int
    sequences: int  # the most in a step
    relative_speed: float
    device: str = ""  # as --devices names it
    faster_flag: str | None = None  # what would trade a little accuracy for speed on this device


@dataclass
class EngineStats:
    """An engine's current load, and its counters since it started."""

    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0
    kv_blocks_used: int = 0
    steps: int = 0
    largest_step_sequences: int = 0
    largest_step_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    encoded_units: int = 0
    encoder_cache_hits: int = 0
    encoder_cache_bytes: int = 0
    restarts: int = 0
    guessed_tokens: int = 0
    confirmed_tokens: int = 0
    # Of the matmuls and attention, on the fused route.
    operations: int = 0
    bytes_read: int = 0

    def __add__(self, other: "EngineStats") -> "EngineStats":
        pairs = ((name, value, getattr(other, name)) for name, value in vars(self).items())
        return EngineStats(**{name: max(a, b) if name.startswith("largest") else a + b for name, a, b in pairs})

    def counters(self) -> "EngineStats":
        """Returns what remains true once the engine is gone."""
        return replace(self, running=0, waiting=0, kv_blocks=0, kv_blocks_used=0, encoder_cache_bytes=0)
