"""What the Responses, Anthropic and Ollama APIs share: each is read as a chat, and writes the reply in its own way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from pydantic import ValidationError

from vlm.core.outputs import RequestOutput
from vlm.runners.protocols.context import invalid_body
from vlm.runners.protocols.replies import Piece
from vlm.runners.protocols.schemas import ChatBody, Json


@dataclass(frozen=True)
class Ending:
    """How a reply ended."""

    reason: str | None  # OpenAI's finish_reason
    result: RequestOutput


class Writer(Protocol):
    """Writes one reply as the events of a stream. Once they are all read, `whole` is the same reply as one object."""

    whole: Json
    streams_calls: bool  # or its API sends each call whole

    def start(self, prompt_tokens: int) -> Iterator[Json]: ...

    def add(self, piece: Piece) -> Iterator[Json]: ...

    def finish(self, ending: Ending) -> Iterator[Json]: ...


def chat_body(fields: Json) -> ChatBody:
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        raise invalid_body(error.errors()) from None


def function_call(call_id: str | None, name: str, arguments: Json | str) -> Json:
    return {"id": call_id or name, "type": "function", "function": {"name": name, "arguments": arguments}}


def data_uri(base64: str) -> str:
    """The content decides the format. The prefix keeps the text from being read as a path or a URL."""
    return f"data:application/octet-stream;base64,{base64}"
