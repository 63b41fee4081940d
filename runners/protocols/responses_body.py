"""The body of OpenAI's Responses API, read as a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from vlm.runners.protocols.other_apis import chat_body, function_call
from vlm.runners.protocols.responses_tools import (
    CustomTool,
    FlatTool,
    FunctionTool,
    HostedTool,
    Tool,
    flat_name,
    flat_tools,
)
from vlm.runners.protocols.schemas import Body, ChatBody, Json, Part


class MessageItem(Part):
    """One turn of a conversation."""

    type: Literal["message"]
    role: str
    content: str | list[Json]


class CallItem(Part):
    """An earlier call."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Part):
    """An earlier call of a tool that takes text."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class ResultItem(Part):
    """What a call returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[Json]


class ReasoningText(Part):
    """A stretch of earlier thinking."""

    text: str


class ReasoningItem(Part):
    """An earlier reply's thinking."""

    type: Literal["reasoning"]
    content: list[ReasoningText] = []
    summary: list[ReasoningText] = []


Item = Annotated[MessageItem | CallItem | CustomCallItem | ResultItem | ReasoningItem, Field(discriminator="type")]


class Items(Part):
    """A conversation as a list of items."""

    input: str | list[Item] = []

    @field_validator("input", mode="before")
    @classmethod
    def _messages_need_no_type(cls, items: Any) -> Any:
        return (
            [{"type": "message"} | i if isinstance(i, dict) else i for i in items] if isinstance(items, list) else items
        )

    def messages(self) -> list[Json]:
        """Returns chat messages. A reply's thinking, text and calls are items of their own, and become one."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        messages: list[Json] = []
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _extend(messages[-1], item)
        return messages


def _extend(reply: Json, item: MessageItem | CallItem | CustomCallItem | ReasoningItem) -> None:
    if isinstance(item, MessageItem):
        reply["content"] += [item.content] if isinstance(item.content, str) else item.content
    elif isinstance(item, CallItem | CustomCallItem):
        arguments = item.arguments if isinstance(item, CallItem) else {"input": item.input}
        reply["tool_calls"].append(function_call(item.call_id, flat_name(item.name, item.namespace), arguments))
    else:
        thought = "".join(part.text for part in item.content or item.summary)
        reply["reasoning_content"] = reply.get("reasoning_content", "") + thought


class AllowedTools(Part):
    """A choice that keeps the model to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]

    def as_chat(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": _as_chat(self.tools)}}


def _as_chat(tools: list[Tool]) -> list[Json]:
    return [tool.as_chat() for tool in flat_tools(tools)]


class TextFormat(Part):
    """The form that an answer must take."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(None, alias="schema")


class TextOptions(Part):
    """What is asked of the answer's text."""

    format: TextFormat = TextFormat.model_validate({})


class ReasoningOptions(Part):
    """How much the model thinks first."""

    effort: str | None = None


class ResponsesBody(Body, Items):
    """The body of /v1/responses."""

    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | CustomTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: Json = {}
    # Each of these would need state that the server does not keep.
    background: Literal[False] = False
    conversation: None = None
    prompt: None = None

    def unused_fields(self) -> list[str]:
        nested = {"text": self.text, "reasoning": self.reasoning}
        inner = [f"{name}.{field}" for name, part in nested.items() for field in part.model_extra or ()]
        hosted = [f"tools[type={tool.type}]" for tool in self.tools if isinstance(tool, HostedTool)]
        return [*super().unused_fields(), *inner, *hosted]

    def as_chat(self, messages: list[Json]) -> ChatBody:
        """`messages` are those of earlier responses, and then this body's own."""
        form, given = self.text.format, self.tool_choice
        choice = FlatTool(given) if isinstance(given, FunctionTool | CustomTool) else given
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        schema = None if form.definition is None else {"schema": form.definition}
        return chat_body(
            self.model_dump(include={"temperature", "top_p", "parallel_tool_calls"})
            | {
                "messages": system + messages,
                "add_generation_prompt": True,
                "max_tokens": self.max_output_tokens,
                "tools": _as_chat(self.tools),
                "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
                "response_format": {"type": form.type, "json_schema": schema},
                "reasoning_effort": self.reasoning.effort,
            }
        )
