"""Puts tools and earlier tool calls into plain text, for chat templates that would otherwise drop them."""

import json
import re
from dataclasses import replace

from vlm.core.requests import ChatPrompt, Message

_INTRODUCTION = 'You can call these functions. Write a call as {"name": ..., "arguments": {...}}.'


def uses_variable(template: str, name: str) -> bool:
    return any(re.search(rf"\b{name}\b", code) for code in re.findall(r"\{[{%].*?[}%]\}", template, re.DOTALL))


def spell_out_tools(prompt: ChatPrompt, template: str) -> list[Message]:
    messages = list(prompt.messages)
    if any("tool_calls" in message.extra for message in messages) and not uses_variable(template, "tool_calls"):
        messages = list(map(_with_calls_as_text, messages))
    if (tools := prompt.template_variables.get("tools")) and not uses_variable(template, "tools"):
        listing = "\n".join([_INTRODUCTION, *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
        # Not in a system message, which some templates refuse or skip.
        first = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
        messages[first] = replace(messages[first], parts=(listing + "\n\n", *messages[first].parts))
    return messages


def _with_calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.extra.get("tool_calls", ())]
    return replace(message, parts=(*filter(None, message.parts), "\n".join(calls))) if calls else message
