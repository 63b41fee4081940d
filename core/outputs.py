"""A request's result, shaped like vLLM's and xLLM's, and built up from the engine's events."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from vlm.core.boxes import View, find_boxes
from vlm.core.errors import VlmError
from vlm.core.events import Accepted, Event, Finished, FinishReason, Pooled, Prefilled, Token, TokenLogprobs
from vlm.core.json_fields import field_probabilities
from vlm.core.thinking import ThinkingSplitter


@dataclass
class CompletionOutput:
    """One of a request's answers."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    probabilities: dict[str, float] | None = None  # of each label of a choice
    reasoning: str | None = None  # if it has been parted from the text
    boxes: list[dict[str, Any]] | None = None  # that it names, in the image's pixels
    text_ends: list[int] = field(
        default_factory=list, repr=False, compare=False
    )  # of each token with log-probabilities

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    # xLLM's names
    num_total_tokens = total_tokens
    num_prompt_tokens = property(lambda self: self.prompt_tokens)
    num_generated_tokens = property(lambda self: self.completion_tokens)
    num_cached_tokens = property(lambda self: self.cached_tokens)


@dataclass(frozen=True)
class Status:
    """A request's outcome, in xLLM's shape."""

    ok: bool
    code: str
    message: str


@dataclass
class RequestOutput:
    """The result of one request."""

    request_id: str
    prompt: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    outputs: list[CompletionOutput] = field(default_factory=lambda: [CompletionOutput(0)])
    finished: bool = False
    num_cached_tokens: int = 0
    error: VlmError | None = None
    model: str | None = field(default=None, repr=False, compare=False)
    device: str | None = field(default=None, repr=False, compare=False)
    view: View | None = field(default=None, repr=False, compare=False)
    pooled: Any = field(default=None, repr=False, compare=False)

    @property
    def usage(self) -> Usage:
        generated = sum(len(output.token_ids) for output in self.outputs)
        return Usage(len(self.prompt_token_ids), generated, self.num_cached_tokens)

    @property
    def status(self) -> Status | None:
        """`error`, as xLLM has it."""
        return Status(False, self.error.type, str(self.error)) if self.error else None

    @property
    def cancelled(self) -> bool:
        return any(output.finish_reason == "abort" for output in self.outputs)


def record(result: RequestOutput, event: Event) -> None:
    match event:
        case Token():
            output = result.outputs[event.index]
            output.text += event.text
            output.token_ids.append(event.token_id)
            output.finish_reason, output.stop_reason = event.finish_reason, event.stop_reason
            output.probabilities = event.probabilities
            if event.logprobs is not None:
                output.logprobs = output.logprobs or []
                output.logprobs.append(event.logprobs)
                output.text_ends.append(len(output.text))
                output.cumulative_logprob = (output.cumulative_logprob or 0) + event.logprobs[event.token_id].logprob
            if event.finish_reason and result.view:
                answer = ThinkingSplitter(result.prompt).feed(output.text, is_last=True)[1]
                output.boxes = find_boxes(answer, result.view) or None
        case Accepted():
            result.prompt, result.prompt_token_ids, result.view = event.prompt, event.prompt_token_ids, event.view
            result.outputs = [CompletionOutput(index) for index in range(event.n)]
        case Prefilled():
            result.num_cached_tokens, result.prompt_logprobs = event.cached_tokens, event.prompt_logprobs
            result.device = event.device
        case Pooled():
            result.pooled, result.outputs[0].finish_reason = event.states, "stop"
        case Finished():
            result.finished, result.error = True, event.error
            for output in result.outputs:
                output.finish_reason = output.finish_reason or ("abort" if event.aborted else "error")


def part_thinking(result: RequestOutput) -> None:
    """Moves each answer's thinking from its text to its `reasoning`."""
    for output in result.outputs:
        thought, answer = ThinkingSplitter(result.prompt).feed(output.text, is_last=True)
        output.text_ends = [end - output.text.rfind(answer) for end in output.text_ends]
        output.text, output.reasoning = answer, thought or None


def token_probabilities(output: CompletionOutput) -> list[tuple[int, float]]:
    """Returns where each token's text ends in the answer, and its probability."""
    each = zip(output.text_ends, output.token_ids, output.logprobs or (), strict=False)
    return [(end, math.exp(scores[token_id].logprob)) for end, token_id, scores in each]


def require_json(result: RequestOutput) -> None:
    """Fails a result that was meant to be JSON, if an answer ended before its JSON did."""
    for output in () if result.error else result.outputs:
        try:
            json.loads(output.text)
            is_whole = output.finish_reason == "stop"  # a number that is cut short still parses
        except ValueError:
            is_whole = False
        if not is_whole:
            causes = {"length": "max_tokens or the context", "repetition": "the loop guard"}
            cause = causes.get(str(output.finish_reason), "a stop rule")
            result.error = VlmError(f"The JSON is incomplete: {cause} ended it after {len(output.token_ids)} tokens.")


def result_row(result: RequestOutput, with_json: bool = False, with_logprobs: bool = True) -> dict[str, Any]:
    """Returns the JSON row that scripts read."""
    usage, error = result.usage, result.error
    answers = [_answer(output) for output in result.outputs]
    for answer, output in zip(answers, result.outputs, strict=True):
        if with_json:
            answer["json"] = None if error else json.loads(answer["text"])
        if output.logprobs and isinstance(answer.get("json"), dict | list):
            answer["field_probabilities"] = field_probabilities(output.text, token_probabilities(output))
        if not with_logprobs:
            answer.pop("logprobs", None)
    row: dict[str, Any] = {"id": result.request_id}
    row |= answers[0] | ({"text": None, "finish_reason": "error"} if error else {})
    row["error"] = error and {"type": error.type, "message": str(error)}
    row["usage"] = vars(usage).copy()
    if result.device and not error:
        row |= {"model": result.model, "device": result.device}
    if result.view and any(output.boxes for output in result.outputs):
        row["image_size"] = list(result.view.size)
    if len(answers) > 1 and not error:
        row["choices"] = answers
    if result.prompt_logprobs is not None:
        row["prompt_logprobs"] = list(map(_scored_token, result.prompt_token_ids, result.prompt_logprobs))
    return row


def _answer(output: CompletionOutput) -> dict[str, Any]:
    answer: dict[str, Any] = {"text": output.text, "finish_reason": output.finish_reason}
    answer |= {name: value for name in ("reasoning", "probabilities", "boxes") if (value := getattr(output, name))}
    if output.logprobs is not None:
        answer["logprobs"] = list(map(_scored_token, output.token_ids, output.logprobs))
    return answer


def _scored_token(token_id: int, logprobs: TokenLogprobs | None) -> dict[str, Any] | None:
    if logprobs is None:
        return None
    entries = {
        candidate: {"id": candidate, "token": item.decoded_token, "logprob": item.logprob, "rank": item.rank}
        for candidate, item in sorted(logprobs.items(), key=lambda entry: entry[1].rank)
    }
    return entries[token_id] | {"top": list(entries.values())}
