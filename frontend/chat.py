"""Renders messages with the model's chat template."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError, SettingsError, shorten, summary
from vlm.core.notices import warn_once
from vlm.core.requests import ChatPrompt, Message
from vlm.core.text import decode_text
from vlm.core.thinking import MARKS
from vlm.frontend.fitting import ImageMarker, TemplateFit
from vlm.frontend.rewording import tools_as_text, with_tools_listed
from vlm.frontend.template import render_template
from vlm.models.prompts.tokenizer import Escaper, Tokenizer

# These are arguments of the renderer, not variables of a template.
_RESERVED = frozenset(
    {
        "chat_template",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "add_generation_prompt",
        "continue_final_message",
    }
)


@dataclass(frozen=True)
class NamedFormat:
    """The template of a prompt format, and the marker that it writes for an image."""

    template: str
    image: str


def read_template(setting: str) -> str:
    """Reads the chat_template setting, which is a file or the template itself."""
    path = Path(setting).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        try:
            return decode_text(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SettingsError(f"The chat template {path} {summary(error)}.") from None
    if "{{" not in setting and "{%" not in setting:
        raise SettingsError(f"chat_template '{shorten(setting)}' is neither a file nor a Jinja template.")
    return setting


class ChatFormat:
    """Renders conversations, and keeps their text from forming control tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | dict[str, str] | None,
        named: Callable[[], NamedFormat],
        image_tokens: Collection[str],
        marker: ImageMarker | None = None,
    ) -> None:
        """`named` stands in for a missing template. `image_tokens` are the processor's markers, if it has any."""
        self._tokenizer, self._image_tokens, self._named = tokenizer, image_tokens, cache(named)
        self._template = template.get("default") if isinstance(template, dict) else template
        self._escaper = lru_cache(maxsize=8)(self._make_escaper)
        self._fit = lru_cache(maxsize=8)(
            lambda own: TemplateFit(own, tokenizer.named_tokens, bool(image_tokens), marker)
        )

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    @property
    def carries_tools(self) -> bool:
        return bool(self._template) and self._fit(self._template).shows_tools

    @property
    def calls_in_json(self) -> bool:
        template = self._template or ""
        return "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template

    @property
    def has_thinking(self) -> bool:
        return any(mark in (self._template or "") for mark in (*MARKS, "enable_thinking"))

    def carries_videos(self, prompt: ChatPrompt) -> bool:
        return "video" in (prompt.template or self._template or "")

    def render(self, prompt: ChatPrompt) -> str:
        own = prompt.template or self._template
        template = own or self._named().template
        if reserved := _RESERVED.intersection(prompt.template_variables):
            raise InputError(f"chat_template_kwargs cannot set '{min(reserved)}'.", "chat_template_kwargs")
        escape = self._escaper(template)
        variables: dict[str, Any] = {"add_generation_prompt": prompt.add_generation_prompt}
        if own:
            turns, is_whole = self._fit(own).turns(prompt.messages, prompt.template_variables | variables, escape)
        else:
            messages, tools, is_whole = list(prompt.messages), prompt.template_variables.get("tools"), True
            if any(message.role == "tool" or "tool_calls" in message.extra for message in messages):
                messages = tools_as_text(messages)
            messages = with_tools_listed(messages, tools) if tools else messages
            turns, variables = self._for_named_format(messages, prompt, escape)
        try:
            given = self._tokenizer.named_tokens | escape(prompt.template_variables) | variables
            text = render_template(template, turns, given, continues=bool(own) and prompt.continue_final_message)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refused these messages: {summary(error)}.") from error
        if not is_whole:
            warn_once("This model's chat template leaves out some of a conversation's messages.")
        return text

    def _make_escaper(self, template: str) -> Escaper:
        """Control tokens are those that frame turns and images. Task tokens, such as <|box_start|>, pass through."""
        tokenizer = self._tokenizer
        in_template = [text for text, token in tokenizer.added.items() if token.special and text in template]
        named = [text for text in tokenizer.named_tokens.values() if isinstance(text, str)]
        return Escaper(tokenizer, [*in_template, *named, *self._image_tokens])

    def _for_named_format(
        self, messages: list[Message], prompt: ChatPrompt, escape: Escaper
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        for message in messages:
            texts = [part for part in message.parts if isinstance(part, str)]
            images = len(message.parts) - len(texts) if self._named().image else 0
            turns.append({"role": message.role, "content": escape("\n".join(filter(None, texts))), "images": images})
        last: dict[str, Any] = turns.pop() if prompt.continue_final_message else {"content": "", "images": 0}
        prefill = self._named().image * last["images"] + last["content"]
        opens_answer = prompt.add_generation_prompt or prompt.continue_final_message
        return turns, {"image": self._named().image, "prefill": prefill, "add_generation_prompt": opens_answer}
