"""Models whose own code has no processor to call, only a `chat` method that builds the prompt and generates.

The conversation travels to the engine as one encoder input. There `chat` runs until it calls transformers' `generate`,
and from then on the engine chooses the tokens, as for any model on the plain route.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import ChatPrompt, Media
from vlm.inputs.decode import decode_image
from vlm.models.loading.files import read_json
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt
from vlm.models.prompts.images import VideoPreprocessor
from vlm.models.prompts.internvl import InternPreprocessor
from vlm.models.prompts.options import Options, checked_options
from vlm.models.prompts.preprocessor import FormattedPrompt
from vlm.models.prompts.tokenizer import INVISIBLE, Tokenizer

Turns = list[tuple[str, list[Any]]]  # each message's role, and its texts and pictures
_QUESTION, _MESSAGES, _SYSTEM = ("query", "question"), ("msgs", "messages"), ("system", "system_prompt")
# The engine does the sampling and the streaming.
_NEUTRAL: dict[str, Any] = {"context": None, "sampling": False, "do_sample": False, "stream": False}
_KNOWN = {
    *_QUESTION,
    *_MESSAGES,
    *_SYSTEM,
    *_NEUTRAL,
    "tokenizer",
    "image",
    "pixel_values",
    "history",
    "generation_config",
}


class ChatMethod:
    """Fills in the arguments of a `chat` method by their names, as MiniCPM-V and InternVL have them."""

    def __init__(self, names: set[str], tokenizer: Any, folder: Path) -> None:
        self._names, self._tokenizer, self._tiles = names, tokenizer, None
        self.end_token_id: int | None = tokenizer.eos_token_id
        if "pixel_values" in names:
            stored = read_json(folder / "config.json")
            self._tiles = InternPreprocessor(folder, stored.get("force_image_size") or 448, 0, stored)

    @classmethod
    def of(cls, model: Any, tokenizer: Any, folder: Path) -> "ChatMethod | None":
        """Returns None unless the model has a `chat` method that takes images, and whose arguments are all known."""
        if not callable(getattr(model, "chat", None)):
            return None
        named = [p for p in inspect.signature(model.chat).parameters.values() if p.kind.name[:3] != "VAR"]
        names, required = {p.name for p in named}, {p.name for p in named if p.default is p.empty}
        sees = names & {"image", "pixel_values"}
        return (
            cls(names, tokenizer, folder) if sees and names & {*_QUESTION, *_MESSAGES} and required <= _KNOWN else None
        )

    def check(self, turns: Turns) -> None:
        """Raises an InputError if the method has no place for some part of the conversation."""
        roles = [role for role, _ in self._split(turns)[1]]
        if self._names & set(_MESSAGES):
            return
        if roles != [*["user", "assistant"] * (len(roles) // 2 if "history" in self._names else 0), "user"]:
            shape = "user and assistant messages in turn" if "history" in self._names else "one user message"
            raise InputError(f"This model's chat method takes {shape}, and these are: {', '.join(roles)}.")
        if "image" in self._names and len(_pictures(turns)) > 1:
            raise InputError("This model's chat method takes one image.")

    def call(self, model: Any, arrays: Mapping[str, Any]) -> None:
        system, turns = self._split(_turns(arrays["messages"].tobytes().decode(), arrays["images"]))
        known = _NEUTRAL | {"tokenizer": self._tokenizer, "image": None, "pixel_values": None}
        known["generation_config"] = {}
        known |= {} if system is None else dict.fromkeys(_SYSTEM, system)
        pictures, takes_messages = _pictures(turns), self._names & set(_MESSAGES)
        if pictures and self._tiles:
            tiles = [self._tiles.encoder_inputs(picture, {}) for picture in pictures]
            pixels = torch.from_numpy(np.stack([_normalised(tile) for own in tiles for tile in own]))
            known["pixel_values"] = pixels.permute(0, 3, 1, 2).to(model.device, model.dtype)
            known["num_patches_list"] = list(map(len, tiles))
        elif pictures and (not takes_messages or len(pictures) == 1 == len(_pictures(turns[:1]))):
            # The first releases take only this form. Later ones also take any images among the text.
            known["image"] = pictures[0]
            turns = [(role, [part for part in parts if isinstance(part, str)]) for role, parts in turns]
        *earlier, last = texts = [_text(parts) for _, parts in turns]
        if takes_messages:
            contents = (turn[1] if _pictures([turn]) else text for turn, text in zip(turns, texts, strict=True))
            messages = [{"role": role, "content": one} for (role, _), one in zip(turns, contents, strict=True)]
            known |= dict.fromkeys(_MESSAGES, messages)
        else:
            history = list(zip(earlier[::2], earlier[1::2], strict=True))
            known |= dict.fromkeys(_QUESTION, last) | {"history": history or None}
        model.chat(**{name: value for name, value in known.items() if name in self._names})

    def _split(self, turns: Turns) -> tuple[str | None, Turns]:
        """Takes out the system prompt, if the method has an argument for it."""
        if turns[0][0] == "system" and self._names & set(_SYSTEM) and not _pictures(turns[:1]):
            return "".join(turns[0][1]), turns[1:]
        return None, turns


def _text(parts: list[Any]) -> str:
    """The method puts an image where it finds <image>, so a typed one is broken up for it."""
    return "".join(p.replace("<image>", f"<{INVISIBLE}image>") if isinstance(p, str) else "<image>\n" for p in parts)


def _normalised(tile: EncoderInput) -> Any:
    scale, shift = tile.arrays["normalisation"]
    return tile.arrays["pixels"][0] * scale + shift


def _turns(messages: str, images: list[Any]) -> Turns:
    pictures = (PIL.Image.fromarray(np.array(pixels)) for pixels in images)
    return [
        (one["role"], [part["text"] if "text" in part else next(pictures) for part in one["content"]])
        for one in json.loads(messages)
    ]


def _pictures(turns: Turns) -> list[PIL.Image.Image]:
    return [part for _, parts in turns for part in parts if not isinstance(part, str)]


class ChatPreprocessor:
    """Passes the messages and the pixels on whole. It counts only the text's tokens, since `chat` makes the prompt."""

    marker: str | None = None
    video_marker: str | None = None
    videos: VideoPreprocessor | None = None
    raw_marker, places_images, needs_image, takes_every_prompt = "", True, False, True
    # With their usual key, parts would look like a template's mistake, and strings would be passed in their place.
    chat_template: Any = (
        """{{ messages | tojson | replace('"type":', '"kind":') """
        "if add_generation_prompt else raise_exception('this model only answers') }}"
    )

    def __init__(self, method: ChatMethod, tokenizer: Tokenizer, settings: Settings) -> None:
        self._method, self._tokenizer, self._settings = method, tokenizer, settings

    def control_tokens(self) -> list[str]:
        return ["<image>", *(text for text, token in self._tokenizer.added.items() if token.special)]

    def checked(self, options: Mapping[str, Any]) -> Options:
        return checked_options(options, {})

    def options(self, image: Media, overrides: Mapping[str, Any]) -> Options:
        return {}

    def token_ids(self, prompt: FormattedPrompt) -> list[int]:
        return self._prepared(prompt).token_ids

    def prepare(self, prompt: FormattedPrompt) -> PreparedPrompt:
        prepared = self._prepared(prompt)
        prompt.limit.fit(prepared.token_ids, self.keeps_images)
        return prepared

    def keeps_images(self, token_ids: list[int], kept: list[int]) -> bool:
        return kept == token_ids

    def _prepared(self, prompt: FormattedPrompt) -> PreparedPrompt:
        request, settings = prompt.limit.request, self._settings
        is_chat = isinstance(request.prompt, ChatPrompt) and not request.prompt.template
        wants_states = request.pooling or request.params.prompt_logprobs is not None
        if not is_chat or wants_states or settings.chat_template or settings.prompt_format:
            raise InputError(
                "This model builds its own prompt, so it takes chat messages only, with no template of yours, "
                "and has no embeddings or prompt log-probabilities."
            )
        messages = str(prompt.content)
        images = [np.asarray(decode_image(image, self._settings)) for image in prompt.images]
        self._method.check(turns := _turns(messages, images))
        text = "".join(part for _, parts in turns for part in parts if isinstance(part, str))
        token_ids, digest = self._tokenizer.encode(text) or [0], hashlib.sha256(messages.encode())
        for pixels in images:
            digest.update(repr(pixels.shape).encode() + pixels.tobytes())
        arrays = {"messages": np.frombuffer(messages.encode(), np.uint8), "images": images}
        return PreparedPrompt(token_ids, (PlacedInput(EncoderInput(arrays, len(token_ids), digest.digest()), 0),))
