"""The standard workloads. Each run makes new prompts and images, so that no earlier run's cache helps."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import PIL.Image
from PIL import ImageDraw, ImageOps

from vlm.core.requests import ChatPrompt, Media, Message
from vlm.inputs.samples import SAMPLE_PHOTOS

_WORDS = (  # noqa: SIM905 (one word a line would fill a page)
    "apple autumn bridge candle castle cloud copper desert engine field forest garden glass harbor island kitchen "
    "ladder letter market meadow mirror morning mountain music ocean orange painter paper pencil planet river road "
    "school shadow silver station stone storm street summer teacher tower train valley village water window winter"
).split()
_INSTRUCTION = (
    "You are an editor at a small newspaper. Rewrite the notes below as one clear and friendly paragraph for young "
    "readers. Keep every fact, use short sentences, avoid rare words, and do not add anything that the notes do not "
    "say. The notes follow:"
)
_TILE = 512


@dataclass(frozen=True)
class Workload:
    """How to make a set of requests, and how to send them."""

    make: Callable[[Random], list[ChatPrompt]]
    new_tokens: int
    at_once: int
    needs_images: bool = True


def _words(random: Random, number: int) -> str:
    return " ".join(random.choices(_WORDS, k=number))


def _user(*parts: str | Media) -> ChatPrompt:
    return ChatPrompt((Message("user", parts),))


def _file(picture: PIL.Image.Image, format: str) -> Media:
    buffer = io.BytesIO()
    picture.save(buffer, format, quality=90)
    return Media(buffer.getvalue(), "the benchmark's image")


def _strip(random: Random) -> Media:
    """Four photos side by side, each cropped anew."""
    strip = PIL.Image.new("RGB", (4 * _TILE, _TILE))
    for index, path in enumerate(random.sample(list(SAMPLE_PHOTOS.values()), 4)):
        with PIL.Image.open(path) as photo:
            left, top, right, bottom = (random.randrange(50) for _ in range(4))
            cropped = photo.crop((left, top, photo.width - right, photo.height - bottom))
        strip.paste(ImageOps.fit(cropped, (_TILE, _TILE)), (index * _TILE, 0))
    return _file(strip, "JPEG")


def _single(random: Random) -> list[ChatPrompt]:
    return [_user(f"Write a story about these: {_words(random, 4)}.")]


def _rewrite(random: Random) -> list[ChatPrompt]:
    shared = f"Job {_words(random, 3)}. {_INSTRUCTION}"
    return [_user(f"{shared} {_words(random, 26)}.") for _ in range(32)]


def _batch(random: Random) -> list[ChatPrompt]:
    return [_user(f"{_words(random, 4)}: write a story about these.") for _ in range(32)]


def _long(random: Random) -> list[ChatPrompt]:
    return [_user(f"{_words(random, 1960)}. Write a story about these.") for _ in range(4)]


def _ask(random: Random) -> list[ChatPrompt]:
    strip = _strip(random)
    return [_user(strip, f"Is there any {word} in these pictures?") for word in random.sample(_WORDS, 16)]


def _caption(random: Random) -> list[ChatPrompt]:
    return [_user(_strip(random), "Describe each of these pictures.") for _ in range(4)]


def _agent(random: Random) -> list[ChatPrompt]:
    """Each screenshot differs from the last in one small box. Earlier turns keep their text and lose their frames."""
    screen = PIL.Image.new("RGB", (4 * _TILE, 2 * _TILE), "white")
    draw = ImageDraw.Draw(screen)
    for top in range(8, screen.height, 32):
        draw.text((16, top), _words(random, 36), fill="black", font_size=20)
    prompts: list[ChatPrompt] = []
    history: list[Message] = []
    for turn in range(1, 5):
        left, top = random.randrange(screen.width - 96), random.randrange(screen.height - 32)
        draw.rectangle((left, top, left + 96, top + 32), fill=(random.randrange(256), 90, 200))
        question = f"Step {turn}. Where should I click next?"
        prompts.append(ChatPrompt((*history, Message("user", (_file(screen, "PNG"), question)))))
        history += [Message("user", (question,)), Message("assistant", (f"Click on {_words(random, 1)}.",))]
    return prompts


def _ocr(random: Random) -> list[ChatPrompt]:
    page = PIL.Image.new("RGB", (3 * _TILE, 4 * _TILE), "white")
    draw = ImageDraw.Draw(page)
    for top in range(64, page.height - 64, 30):
        draw.text((64, top), _words(random, 18), fill="black", font_size=22)
    return [_user(_file(page, "PNG"), "Transcribe this page.")]


WORKLOADS = {
    "single": Workload(_single, new_tokens=128, at_once=1, needs_images=False),
    "rewrite": Workload(_rewrite, new_tokens=64, at_once=16, needs_images=False),
    "ask": Workload(_ask, new_tokens=32, at_once=16),
    "caption": Workload(_caption, new_tokens=32, at_once=4),
    "agent": Workload(_agent, new_tokens=16, at_once=1),
    "ocr": Workload(_ocr, new_tokens=1000, at_once=1),
    "batch": Workload(_batch, new_tokens=128, at_once=32, needs_images=False),
    "long": Workload(_long, new_tokens=64, at_once=4, needs_images=False),
}
USUAL = ("single", "rewrite", "ask", "caption", "agent")


def sample_texts() -> list[str]:
    prompts = (prompt for workload in WORKLOADS.values() for prompt in workload.make(Random(0)))
    return [
        part for prompt in prompts for message in prompt.messages for part in message.parts if isinstance(part, str)
    ]


WARM_UP = Workload(_single, new_tokens=8, at_once=1, needs_images=False)
