"""Puts each video's frames into the prompt in its place, as images with their times."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.options import options_of
from vlm.core.requests import ChatPrompt, Image, Request
from vlm.core.values import integer
from vlm.inputs.video import Clip, read_clip
from vlm.models.cutters import checked_options

_MOST_FRAMES = 256  # of all a prompt's videos, unless max_frames allows one of them more


def knows_frames(processor: Any) -> bool:
    """Whether the model was trained on frames as images, with words that its processor supplies."""
    return hasattr(processor, "video_token") and hasattr(processor, "end_of_utterance_token")


def with_frames(request: Request, processor: Any, settings: Settings) -> Request:
    known = {"fps": options_of(Settings)["fps"].type, "max_frames": integer(1, settings.max_frames)}
    own = checked_options({name: value for name, value in request.processor_kwargs.items() if name in known}, known)
    request = replace(request, processor_kwargs={k: v for k, v in request.processor_kwargs.items() if k not in known})
    if not any(image.video_format for image in request.prompt.images):
        return request
    if not isinstance(request.prompt, ChatPrompt):
        raise InputError("A video needs chat messages, and this prompt is raw.")
    frames = 0

    def expanded(part: str | Image) -> list[str | Image]:
        nonlocal frames
        if isinstance(part, str) or not part.video_format:
            return [part]
        clip = read_clip(part, settings, own.get("fps", settings.fps), own.get("max_frames", settings.max_frames))
        if (frames := frames + len(clip.frames)) > (most := max(_MOST_FRAMES, settings.max_frames)):
            raise InputError(f"The prompt's videos have over {most} frames in all. Lower fps or max_frames.")
        *labels, ending = _trained_words(clip, processor) if knows_frames(processor) else _plain_words(clip)
        return [*(item for pair in zip(labels, clip.frames, strict=True) for item in pair), ending]

    messages = (
        replace(message, parts=tuple(item for part in message.parts for item in expanded(part)))
        for message in request.prompt.messages
    )
    return replace(request, prompt=replace(request.prompt, messages=tuple(messages)))


def _trained_words(clip: Clip, processor: Any) -> list[str]:
    """The text around the frames."""
    metadata = SimpleNamespace(fps=1, timestamps=clip.timestamps, duration=clip.duration)
    one_frame = processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
    return list(processor.replace_video_token({"video_metadata": [metadata]}, 0).split(one_frame))


def _plain_words(clip: Clip) -> list[str]:
    return [*(f"\nVideo frame at {seconds:.1f} s: " for seconds in clip.timestamps), "\n"]
