"""The tools of OpenAI's Responses API. A model sees each as a plain function."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from vlm.runners.protocols.schemas import Function, Json, Part

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Function):
    """A tool that takes JSON."""

    type: Literal["function"]


class CustomTool(Part):
    """A tool that takes any text, perhaps in a grammar."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Json = {}


class Namespace(Part):
    """A group of tools."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[FunctionTool | CustomTool]


class HostedTool(Part):
    """A tool that OpenAI's servers run, or that only OpenAI's models know."""

    type: str


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return f"<{kind if kind in ('function', 'custom', 'namespace') else 'hosted'}>"  # no field's name, for errors


Tool = Annotated[
    Annotated[FunctionTool, Tag("<function>")]
    | Annotated[CustomTool, Tag("<custom>")]
    | Annotated[Namespace, Tag("<namespace>")]
    | Annotated[HostedTool, Tag("<hosted>")],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class FlatTool:
    """A tool that the client runs, and the group that it came in."""

    tool: FunctionTool | CustomTool
    group: Namespace | None = None

    @property
    def name(self) -> str:
        return flat_name(self.tool.name, self.group.name if self.group else None)

    def as_chat(self) -> Json:
        tool, about = self.tool, [self.tool.description]
        if isinstance(tool, CustomTool) and (grammar := tool.format.get("definition")):
            about.append(f"The input follows this {tool.format.get('syntax', '')} grammar:\n{grammar}")
        parameters = _ONE_TEXT if isinstance(tool, CustomTool) else tool.parameters
        description = "\n\n".join(filter(None, about)) or None
        return {"function": {"name": self.name, "description": description, "parameters": parameters}}

    def call_fields(self) -> Json:
        """Returns what a call of it starts with."""
        kind, field = (
            ("custom_tool_call", "input") if isinstance(self.tool, CustomTool) else ("function_call", "arguments")
        )
        return {"type": kind, "name": self.tool.name, field: ""} | (
            {"namespace": self.group.name} if self.group else {}
        )


def flat_tools(tools: list[Tool]) -> Iterator[FlatTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (FlatTool(inner, tool) for inner in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield FlatTool(tool)
