"""Ollama's chat, generate and embed."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from vlm.runners.protocols.other_apis import Ending, chat_body, data_uri, function_call
from vlm.runners.protocols.replies import Piece, Thought
from vlm.runners.protocols.schemas import Body, ChatBody, Json, Part, Tool

_SAME = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_OPTIONS = {name: name for name in _SAME} | {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


class CalledFunction(Part):
    """The name and the arguments of an earlier call."""

    name: str
    arguments: Json = {}


class EarlierCall(Part):
    """An earlier call."""

    id: str | None = None
    function: CalledFunction


class OllamaMessage(Part):
    """One turn of a conversation."""

    role: str
    content: str = ""
    images: list[str] = []
    thinking: str | None = None
    tool_calls: list[EarlierCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_chat(self) -> Json:
        images = [{"type": "image", "url": data_uri(image)} for image in self.images]
        return {
            "role": self.role.lower(),
            "content": [*images, self.content] if images else self.content,
            "reasoning_content": self.thinking,
            "tool_calls": [function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id or self.tool_name,
        }


class AnswerBody(Body):
    """The fields that chat and generate share."""

    format: Literal["", "json"] | Json = ""
    options: Json = {}
    stream: bool = True
    think: bool | str | None = None

    def unused_fields(self) -> list[str]:
        return [*super().unused_fields(), *(f"options.{name}" for name in self.options if name not in _OPTIONS)]

    def _chat(self, messages: list[OllamaMessage], tools: list[Tool]) -> ChatBody:
        fields = {_OPTIONS[name]: value for name, value in self.options.items() if name in _OPTIONS}
        if fields.get("max_tokens") in (-1, -2):  # no limit but the context
            del fields["max_tokens"]
        if fields.get("seed") == -1:
            del fields["seed"]
        if self.format:
            schema = {"type": "json_schema", "json_schema": {"schema": self.format}}
            fields["response_format"] = {"type": "json_object"} if self.format == "json" else schema
        if isinstance(self.think, bool):
            fields["chat_template_kwargs"] = {"enable_thinking": self.think}
        else:
            fields["reasoning_effort"] = self.think
        return chat_body(fields | {"messages": [message.as_chat() for message in messages], "tools": tools})


class OllamaChatBody(AnswerBody):
    """The body of /api/chat."""

    messages: list[OllamaMessage] = []
    tools: list[Tool] = []

    def as_chat(self) -> ChatBody | None:
        """None stands for a request that only asks to load the model."""
        return self._chat(self.messages, self.tools) if self.messages else None


class GenerateBody(AnswerBody):
    """The body of /api/generate."""

    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
    context: list[int] = []  # of an earlier reply, which this one follows
    # Each of these would change the prompt, so it is refused unless it is empty.
    suffix: Literal[""] = ""
    template: Literal[""] = ""

    def question(self) -> OllamaMessage:
        return OllamaMessage(role="user", content=self.prompt, images=self.images)

    def as_chat(self, earlier: Sequence[Json] = ()) -> ChatBody | None:
        """None stands for a request that only asks to load the model."""
        system = [OllamaMessage(role="system", content=self.system)] if self.system else []
        return (
            self._chat([*system, *map(OllamaMessage.model_validate, earlier), self.question()], [])
            if self.prompt or self.images
            else None
        )


class EmbedBody(Body):
    """The body of /api/embed."""

    input: str | list[str] = []
    truncate: bool = True
    dimensions: int | None = None


class OneEmbeddingBody(Body):
    """The body of /api/embeddings."""

    prompt: str = ""


class ShowBody(Body):
    """The body of /api/show."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class LineWriter:
    """Writes a reply as lines: with a `message` for chat, and with a `response` for generate."""

    streams_calls = False

    def __init__(self, model: str, is_chat: bool, keep: Callable[[str], list[int]] | None = None) -> None:
        """`keep` stores the answer, and returns the `context` by which a later request goes on from it."""
        self._model, self._is_chat, self._keep, self._accepted = model, is_chat, keep, 0
        self._pieces: list[Piece] = []
        self._started, self._first_piece = time.monotonic_ns(), 0
        self.whole = self._line([]) | {"done": True, "done_reason": "load"}

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        self._accepted = time.monotonic_ns()
        return iter(())

    def add(self, piece: Piece) -> Iterator[Json]:
        self._pieces.append(piece)
        self._first_piece = self._first_piece or time.monotonic_ns()
        yield self._line([piece])

    def finish(self, ending: Ending) -> Iterator[Json]:
        now, counts = time.monotonic_ns(), ending.result.usage
        first = self._first_piece or now
        last: Json = {
            "done": True,
            "done_reason": "length" if ending.reason == "length" else "stop",
            "total_duration": now - self._started,
            "load_duration": self._accepted - self._started,
            "prompt_eval_count": counts.prompt_tokens,
            "prompt_eval_duration": first - self._accepted,
            "eval_count": counts.completion_tokens,
            "eval_duration": now - first,
        }
        whole = self._line(self._pieces)
        last |= {"context": self._keep(whole["response"])} if self._keep else {}
        self.whole = whole | last
        yield self._line([]) | last

    def _line(self, pieces: list[Piece]) -> Json:
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        calls = [
            {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": call.as_object()}}
            for call in pieces
            if not isinstance(call, str | Thought)
        ]
        optional = {"thinking": "".join(p.text for p in pieces if isinstance(p, Thought)), "tool_calls": calls}
        more = {name: value for name, value in optional.items() if value}
        reply: Json = (
            {"message": {"role": "assistant", "content": text, **more}} if self._is_chat else {"response": text, **more}
        )
        return {"model": self._model, "created_at": timestamp(time.time()), **reply, "done": False}
