"""Named prompt formats, for checkpoints that have no chat template.

Each template in formats/ gets `messages` (role, content, and a count of images), `image` (the model's own marker,
if it is known) and `prefill` (the start of the answer).
"""

from pathlib import Path

_FOLDER = Path(__file__).with_name("formats")
# The first whose words occur in the model's name wins, so the more specific come first.
_WORDS = {
    "pixtral": ("pixtral",),
    "vicuna0": ("yi-vl",),
    "phintern": ("internvl-chat-4b", "internvl2-4b"),
    "chatml": ("34b", "yi-6b", "nanollava", "internvl", "llava-onevision", "llava_onevision", "aquila", "qwen"),
    "falcon": ("falcon",),
    "florence": ("florence",),
    "fuyu": ("fuyu",),
    "bare": ("paligemma", "blip", "kosmos", "pix2struct"),
    "gemma": ("gemma",),
    "glm4v": ("glm-4v",),
    "llama2": ("bakllava", "8x7b", "mistral", "mixtral", "llama-2"),
    "llama3": ("llama-3", "llama3", "360vl", "mllama"),
    "phi15": ("moondream", "monkey"),
    "phi3": ("phi3", "phi-3"),
}


def format_template(name: str) -> str:
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def guess_format(*names: str) -> str | None:
    """Guesses a prompt format from the model's name, or failing that its type."""
    found = (format for name in names for format, words in _WORDS.items() if any(w in name.lower() for w in words))
    return next(found, None)
