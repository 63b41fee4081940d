"""Fits a conversation to a chat template. What a template handles is learnt by rendering marks in place of text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

from vlm.core.requests import Media, Message
from vlm.frontend.rewording import rewordings, with_tools_listed
from vlm.frontend.template import render_template
from vlm.models.prompts.tokenizer import INVISIBLE, Escaper

_PRINTED_LIST = re.compile(r"""['"]type['"]: ?['"](text|image)['"]""")
_MARK = re.compile(r"vlm\d+mark")
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "vlm0mark", "description": "F", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class ImageMarker:
    """What a template should write for an image, and what to write where it does not."""

    token: str
    raw: str


@dataclass(frozen=True)
class _Form:
    """How a template takes one role's content."""

    takes_parts: bool
    shows_images: bool
    takes_text: bool


class TemplateFit:
    """Turns messages into the turns that one template renders whole."""

    def __init__(self, template: str, variables: Mapping[str, Any], sees: bool, marker: ImageMarker | None) -> None:
        """A model that `sees` gets lists of parts where its template takes both forms, and any other gets strings."""
        self._template, self._variables, self._sees, self._marker = template, dict(variables), sees, marker
        self._forms: dict[str, _Form] = {}

    @cached_property
    def shows_tools(self) -> bool:
        asking = self._turn(Message("user", ("Hi",)), None)
        return "vlm0mark" in (self._rendered([asking], {"tools": [_TOOL]}) or "")

    def turns(
        self, messages: Sequence[Message], variables: Mapping[str, Any], escape: Escaper
    ) -> tuple[list[dict[str, Any]], bool]:
        """Returns the turns, and whether the template shows all of them."""
        if (tools := variables.get("tools")) and not self.shows_tools:
            messages = with_tools_listed(messages, tools)
        is_whole = len(messages) == 1 and messages[0].role == "user"  # a template may have a fixed prompt on purpose
        if not is_whole:
            marked, marks = _marked(messages)
            for reword in rewordings(messages):
                text = self._rendered([self._turn(message, None) for message in reword(marked)], variables)
                if is_whole := text is not None and marks <= set(_MARK.findall(text)):
                    messages = reword(messages)
                    break
        return [self._turn(message, escape) for message in messages], is_whole

    def _turn(self, message: Message, escape: Escaper | None) -> dict[str, Any]:
        form = self._form(message.role)
        safe: Callable[[Any], Any] = escape or (lambda same: same)
        parts: list[dict[str, str]] = []
        for part, following in zip(message.parts, (*message.parts[1:], None), strict=True):
            if isinstance(part, str):
                # Two parts must not join into a control token either.
                seam = "\n" if not form.takes_parts else INVISIBLE if part[-1:].strip() else ""
                parts.append({"type": "text", "text": safe(part) + seam * isinstance(following, str)})
            elif self._marker and not (form.shows_images or part.video_format):
                parts.append({"type": "text", "text": self._marker.raw})
            else:
                parts.append({"type": "video" if part.video_format else "image"})
        # To a template such as Gemma 4's, a list with an empty text is content, which would end the model's turn.
        is_empty = form.takes_text and message.parts == ("",)
        is_text = is_empty or (not form.takes_parts and all("text" in part for part in parts))
        content = "".join(part["text"] for part in parts) if is_text else parts
        return {**safe(message.extra), "role": message.role, "content": content}

    def _form(self, role: str) -> _Form:
        if role not in self._forms:
            text = {"type": "text", "text": "vlm0mark"}
            works = {True: self._shows(role, [text], "vlm0mark"), False: self._shows(role, "vlm0mark", "vlm0mark")}
            takes_parts = self._sees if works[self._sees] or not works[not self._sees] else not self._sees
            with_image = [{"type": "image"}, text]
            shows_images = takes_parts and (not self._marker or self._shows(role, with_image, self._marker.token))
            self._forms[role] = _Form(takes_parts, shows_images, works[False])
        return self._forms[role]

    def _shows(self, role: str, content: Any, mark: str) -> bool:
        """Says whether a turn with this content, in its usual place, puts the mark into the prompt."""
        turn = {"role": role, "content": content}
        conversations = [[turn]]
        if role != "user":
            user = self._turn(Message("user", ("Hi",)), None)
            conversations = [[turn, user] if role == "system" else [user, turn, user]]
        if role == "tool":
            calling = self._turn(Message("assistant", ("",)), None)
            calls = (_CALL, _CALL | {"function": {"name": "f", "arguments": "{}"}})
            turn |= {"tool_call_id": _CALL["id"], "name": "f"}
            conversations = [[user, calling | {"tool_calls": [call]}, turn] for call in calls]
        # Some templates work only with tools.
        texts = (
            self._rendered(turns, {}) or self._rendered(turns, {"tools": [_TOOL]}) or "" for turns in conversations
        )
        return any(mark in text and not _PRINTED_LIST.search(text) for text in texts)

    def _rendered(self, turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> str | None:
        try:
            return render_template(
                self._template, turns, {**self._variables, "add_generation_prompt": True, **variables}
            )
        except Exception:  # a template can raise anything
            return None


def _marked(messages: Sequence[Message]) -> tuple[list[Message], set[str]]:
    """Returns the conversation with a mark for each text and each call's arguments, and those marks."""
    numbers, marks = count(1), set[str]()

    def mark() -> str:
        marks.add(text := f"vlm{next(numbers)}mark")
        return text

    def part_of(part: str | Media) -> str | Media:
        return mark() if isinstance(part, str) and part.strip() else part

    def call_of(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {
            "function": function | {"arguments": mark() if isinstance(function["arguments"], str) else {"a": mark()}}
        }

    marked = []
    for message in messages:
        calls = {"tool_calls": list(map(call_of, own))} if (own := message.extra.get("tool_calls")) else {}
        marked.append(replace(message, parts=tuple(map(part_of, message.parts)), extra=message.extra | calls))
    return marked, marks
