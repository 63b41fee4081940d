"""The conversation templates that FastChat's gateway asks a worker for, and builds its prompts from."""

import re
from typing import Any

from vlm.core.errors import SettingsError, suggestion

IMAGE_PLACEHOLDER = "$$<image>$$"
# FastChat's separator styles. Those above 7, ChatML among them, have other numbers in other releases.
_COLON_TWO, _LLAMA2 = 2, 7
_TURN, _END = "<|vlm_turn|>", "<|vlm_end|>"


def _template(name: str, style: int, roles: tuple[str, str], sep: str, **more: Any) -> dict[str, Any]:
    usual = {"system_template": "{system_message}", "system_message": "", "messages": [], "offset": 0}
    stops = {"sep2": None, "stop_str": None, "stop_token_ids": None}
    return {"name": name, "sep_style": style, "roles": roles, "sep": sep} | usual | stops | more


def _marked(name: str, system_message: str = "") -> dict[str, Any]:
    """FastChat's fixed styles cannot express most chat formats. These markers only carry the turns to `read_turns`."""
    system = {"system_template": f"{_TURN}system: {{system_message}}", "system_message": system_message}
    return _template(name, _COLON_TWO, (f"{_TURN}user", f"{_TURN}assistant"), _END, sep2=_END, **system)


OWN_TEMPLATE = _marked("vlm")  # its turns go to the model's own chat template
_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_INSTRUCT = ("[INST]", "[/INST]")
_NAMED = {
    template["name"]: template
    for template in (
        _template("vicuna_v1.1", _COLON_TWO, ("USER", "ASSISTANT"), " ", sep2="</s>", system_message=_VICUNA_SYSTEM),
        _marked("chatml") | {"stop_str": "<|im_end|>"},
        _marked("llava-chatml", "Answer the questions.") | {"stop_str": "<|im_end|>"},
        _template(
            "llama-2",
            _LLAMA2,
            _INSTRUCT,
            " ",
            sep2=" </s><s>",
            system_template="[INST] <<SYS>>\n{system_message}\n<</SYS>>\n\n",
        ),
        _template("mistral", _LLAMA2, _INSTRUCT, " ", sep2="</s>", system_template="[INST] {system_message}\n"),
    )
}


def named_template(name: str) -> dict[str, Any]:
    if name not in _NAMED:
        known = f"There are {', '.join(_NAMED)}; without one, the model's own chat template is used."
        raise SettingsError(f"Unknown conv_template '{name}'{suggestion(name, _NAMED)} {known}")
    return _NAMED[name]


def read_turns(prompt: str) -> list[tuple[str, str]] | None:
    """Returns the roles and texts of a prompt with our markers, or None for any other prompt."""
    if not prompt.startswith(_TURN):
        return None
    opening = rf"(?:^|{re.escape(_END)}){re.escape(_TURN)}(system|user|assistant): ?"
    _, *pieces = re.split(opening, prompt.removesuffix(_END))
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [(role, text) for role, text in turns if text or role == "user"] or None


def as_chatml(turns: list[tuple[str, str]]) -> str:
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
