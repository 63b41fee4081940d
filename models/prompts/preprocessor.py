"""The one interface through which a prompt's images become tokens and encoder inputs, on every route."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from vlm.core.requests import Media
from vlm.models.prepared import PreparedPrompt
from vlm.models.prompts.images import VideoPreprocessor
from vlm.models.prompts.length import LengthLimit
from vlm.models.prompts.options import Options


@dataclass(frozen=True)
class FormattedPrompt:
    """Text or token ids with one marker for each image, after the chat template and before the preprocessor."""

    content: str | tuple[int, ...]
    images: tuple[Media, ...]  # in the order of their markers. A video's content is its Clip
    overrides: Mapping[str, Any]  # the request's own processor settings
    add_start: bool | None  # None adds the start token unless the text has it
    limit: LengthLimit


class Preprocessor(Protocol):
    """Expands a prompt's image markers, and makes the vision tower's inputs. It is safe from several threads."""

    marker: str | None  # the token that stands for an image
    video_marker: str | None  # and for a video, if the family has a form of its own for them
    videos: VideoPreprocessor | None
    takes_every_prompt: bool  # even one without images
    chat_template: Any  # the processor's own, which wins over the tokenizer's

    @property
    def raw_marker(self) -> str:
        """What a hand-written prompt has for an image."""

    @property
    def places_images(self) -> bool:
        """Whether it needs no marker, and puts the images ahead of the text by itself."""

    @property
    def needs_image(self) -> bool:
        """Whether the model cannot run on text alone."""

    def control_tokens(self) -> list[str]:
        """Returns the tokens that frame images, which typed text must not form."""

    def checked(self, options: Mapping[str, Any]) -> Options:
        """Parses processor settings, or raises an InputError."""

    def options(self, image: Media, overrides: Mapping[str, Any]) -> Options:
        """Returns the settings for one image, as transformers' processor spells them."""

    def token_ids(self, prompt: FormattedPrompt) -> list[int]:
        """Returns the prompt's tokens, however many. Where it can, it resizes no image."""

    def prepare(self, prompt: FormattedPrompt) -> PreparedPrompt:
        """Returns the prompt within its limit, with its encoder inputs."""

    def keeps_images(self, token_ids: list[int], kept: list[int]) -> bool:
        """Says whether a prompt that is truncated to `kept` still has all its images."""
