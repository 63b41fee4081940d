"""Renders messages with the model's chat template."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError, SettingsError, shorten, summary
from vlm.core.requests import ChatPrompt, Message
from vlm.core.text import decode_text
from vlm.models.prompts.template import render_template
from vlm.models.prompts.tokenizer import INVISIBLE, Escaper, Tokenizer
from vlm.models.prompts.tool_prompts import spell_out_tools, uses_variable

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
    ) -> None:
        """`named` stands in for a missing template. `image_tokens` are the processor's markers, if it has any."""
        self._tokenizer, self._image_tokens, self._named = tokenizer, image_tokens, cache(named)
        self._template = template.get("default") if isinstance(template, dict) else template
        self._escaper = lru_cache(maxsize=8)(self._make_escaper)

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    @property
    def carries_tools(self) -> bool:
        return uses_variable(self._template or "", "tools")

    def carries_videos(self, prompt: ChatPrompt) -> bool:
        return "video" in (prompt.template or self._template or "")

    def render(self, prompt: ChatPrompt) -> str:
        own = prompt.template or self._template
        template = own or self._named().template
        if reserved := _RESERVED.intersection(prompt.template_variables):
            raise InputError(f"chat_template_kwargs cannot set '{min(reserved)}'.", "chat_template_kwargs")
        escape, messages = self._escaper(template), spell_out_tools(prompt, template)
        variables: dict[str, Any] = {"add_generation_prompt": prompt.add_generation_prompt}
        if own:
            turns = [self._for_template(message, escape) for message in messages]
        else:
            turns, variables = self._for_named_format(messages, prompt, escape)
        try:
            given = self._tokenizer.named_tokens | escape(prompt.template_variables) | variables
            return render_template(template, turns, given, continues=bool(own) and prompt.continue_final_message)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refused these messages: {summary(error)}.") from error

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

    def _for_template(self, message: Message, escape: Escaper) -> dict[str, Any]:
        content: Any
        if self._image_tokens:
            content = []
            for part, following in zip(message.parts, (*message.parts[1:], None), strict=True):
                if isinstance(part, str):
                    # Two parts must not join into a control token either.
                    seam = INVISIBLE if isinstance(following, str) and part[-1:].strip() else ""
                    content.append({"type": "text", "text": escape(part) + seam})
                else:
                    content.append({"type": "video" if part.video_format else "image"})
        else:
            content = escape("\n".join(map(str, message.parts)))
        return {**escape(message.extra), "role": message.role, "content": content}
