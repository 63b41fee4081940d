"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from vlm.runners.protocols.other_apis import Ending, chat_body, data_uri, function_call
from vlm.runners.protocols.replies import Piece, Thought
from vlm.runners.protocols.schemas import Body, ChatBody, Json, Part

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
# Claude Code's line for Anthropic's accounts. It changes, so no prompt after it would ever be found in the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_STOP_REASONS: dict[str | None, str] = {"length": "max_tokens", "tool_calls": "tool_use"}


class Text(Part):
    """A block of text."""

    type: Literal["text"]
    text: str


class Inline(Part):
    """A file's content."""

    type: Literal["base64", "text"]
    data: str


class Link(Part):
    """A file's address."""

    type: Literal["url"]
    url: str


class File(Part):
    """An image or a document."""

    type: Literal["image", "document"]
    source: Inline | Link = Field(discriminator="type")
    title: str | None = None
    context: str | None = None


class Thinking(Part):
    """An earlier reply's thinking."""

    type: Literal["thinking"]
    thinking: str


class RedactedThinking(Part):
    """Thinking that only Anthropic's servers can read."""

    type: Literal["redacted_thinking"]


class ToolReference(Part):
    """A tool that a search has found. Its definition is among the request's."""

    type: Literal["tool_reference"]
    tool_name: str


class ToolUse(Part):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResult(Part):
    """What a call returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Text | File | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = Annotated[Text | File | Thinking | RedactedThinking | ToolUse | ToolResult, Field(discriminator="type")]


class Turn(Part):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class CustomTool(Part):
    """A tool that the client runs. The server has none of its own."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool = False


class ToolChoice(Part):
    """Whether the model must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingChoice(Part):
    """Whether the model thinks first."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Part):
    """The schema that an answer must follow."""

    definition: Json = Field(alias="schema")


class OutputConfig(Part):
    """The form of the answer, and the effort for it."""

    format: OutputFormat | None = None
    effort: str | None = None


class MessagesBody(Body):
    """The body of /v1/messages and /v1/messages/count_tokens."""

    messages: list[Turn]
    system: str | list[Text] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False
    tools: list[CustomTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingChoice | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def unused_fields(self) -> list[str]:
        nested = self.thinking.model_extra if self.thinking else None
        return [*super().unused_fields(), *(f"thinking.{name}" for name in nested or ())]

    def as_chat(self) -> ChatBody:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        system = "\n\n".join(filter(None, (_BILLING.sub("", text) for text in texts)))
        turns = [Turn(role="system", content=system)] if system else []
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        named = {"type": "function", "function": {"name": choice.name}}
        blocks = (block for turn in self.messages for block in turn.content if isinstance(block, ToolResult))
        found = {part.tool_name for block in blocks for part in block.content if isinstance(part, ToolReference)}
        # A deferred tool is shown once it has been found, or at once if no tool could find it.
        can_search = any("search" in tool.name.lower() and not tool.defer_loading for tool in self.tools)
        tools = (t for t in self.tools if not (t.defer_loading and can_search) or t.name in (*found, choice.name))
        functions = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in tools]
        return chat_body(
            self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
            | {
                "messages": [message for turn in (*turns, *self.messages) for message in _messages(turn)],
                "stop": self.stop_sequences,
                "tools": [{"function": function} for function in functions],
                "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
                "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
                "reasoning_effort": self.output_config.effort,
                "chat_template_kwargs": self.thinking and {"enable_thinking": self.thinking.type != "disabled"},
            }
        )


def _parts(block: Text | File | ToolReference) -> list[Json | str]:
    if isinstance(block, ToolReference):
        return [f"The tool {block.tool_name} is available.\n"]
    if isinstance(block, Text):
        return [block.text]
    source, notes = block.source, [note for note in (block.title, block.context) if note]
    if isinstance(source, Inline) and source.type == "text":
        return [*notes, source.data]
    url = source.url if isinstance(source, Link) else data_uri(source.data)
    return [*notes, {"type": "image", "url": url} if block.type == "image" else {"type": "file", "file_data": url}]


def _messages(turn: Turn) -> Iterator[Json]:
    """Each tool's result becomes a message, ahead of the rest of its turn."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    for result in (results := [block for block in turn.content if isinstance(block, ToolResult)]):
        given = [result.content] if isinstance(result.content, str) else [p for b in result.content for p in _parts(b)]
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": ["Error:"] * result.is_error + given}
    if not results or len(results) < len(turn.content):
        yield {
            "role": turn.role,
            "content": [part for block in turn.content if isinstance(block, Text | File) for part in _parts(block)],
            "reasoning_content": "".join(b.thinking for b in turn.content if isinstance(b, Thinking)) or None,
            "tool_calls": [function_call(b.id, b.name, b.input) for b in turn.content if isinstance(b, ToolUse)],
        }


def error_of(status: int, message: str, lengths: tuple[int, int] | None) -> Json:
    if lengths:  # Claude Code compacts its conversation on these very words
        message = "prompt is too long: {} tokens > {} maximum".format(*lengths)
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter:
    """Writes a reply as a message of blocks."""

    streams_calls = True

    def __init__(self, call_id: str, model: str) -> None:
        self._blocks: list[Json] = []
        self.whole: Json = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": model}
        self.whole |= {"content": self._blocks, "stop_reason": None, "stop_sequence": None}

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self.whole | {"content": [], "usage": usage}}

    def add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, str | Thought):
            kind, text = ("text", piece) if isinstance(piece, str) else ("thinking", piece.text)
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._blocks[-1][kind] += text
            delta = {"type": f"{kind}_delta", kind: text}
        else:
            if not piece.continues:
                yield from self._open({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
                self._blocks[-1]["input"] = piece.as_object() if piece.arguments else {}
            delta = {"type": "input_json_delta", "partial_json": piece.arguments}
        yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def finish(self, ending: Ending) -> Iterator[Json]:
        yield from self._close()
        counts, stop = ending.result.usage, ending.result.outputs[0].stop_reason
        delta: Json = {"stop_reason": _STOP_REASONS.get(ending.reason, "end_turn"), "stop_sequence": None}
        if ending.reason == "stop" and isinstance(stop, str):
            delta = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        usage = {
            "input_tokens": counts.prompt_tokens - counts.cached_tokens,
            "cache_read_input_tokens": counts.cached_tokens,
            "output_tokens": counts.completion_tokens,
        }
        self.whole |= delta | {"usage": usage}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
