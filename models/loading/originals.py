"""First releases that transformers cannot run as they are, and the checkpoints to use in their place."""

import re

_GENERAL = "Qwen/Qwen3-VL-8B-Instruct"
_SMALL = "HuggingFaceTB/SmolVLM2-2.2B-Instruct"
# A pattern for the model's name, type or class. The first that matches wins.
_CONVERTED = {
    r"llava.*onevision|llavaqwen": "llava-hf/llava-onevision-qwen2-7b-ov-hf",
    r"llava-v1\.6|llavamistral": "llava-hf/llava-v1.6-mistral-7b-hf",
    r"llava-v1\.5|llavallama": "llava-hf/llava-1.5-7b-hf",
    r"florence": "florence-community/Florence-2-base-ft",
    r"got.?ocr|gotqwen": "stepfun-ai/GOT-OCR-2.0-hf",
    r"emu3": "BAAI/Emu3-Chat-hf",
    r"pixtral": "mistral-community/pixtral-12b",
    r"deepseek.?vl(?!2|_v2)": "deepseek-community/deepseek-vl-1.3b-chat",
}
_SUCCESSORS = {
    r"internvl|xcomposer|monkey|nvlm": "OpenGVLab/InternVL3-8B-hf",
    r"ovis": "thisisiron/Ovis2-2B-hf",
    r"molmo": "allenai/Molmo2-8B",
    r"minicpm|omnilmm": "openbmb/MiniCPM-V-4.6",
    r"glm-4v|chatglm|cogvlm": "zai-org/GLM-4.1V-9B-Thinking",
    r"emu2": "BAAI/Emu3-Chat-hf",
    r"joy.?caption": "fancyfeast/llama-joycaption-beta-one-hf-llava",
    r"moondream|nanollava|bunny|phi.?3.*v": _SMALL,
    r"qwen-vl|dv-qwen|deepseek.?vl.?v?2|aquila|360vl|xgen.?mm|omchat": _GENERAL,
    r"llama.?3.?vision|mantis|dragonfly|minigemini|mgm|yi-vl": _GENERAL,
}


def replacement(*names: str) -> str:
    """Names the checkpoint to use instead, in a sentence that starts with a space, if there is one."""
    for name in names:
        for table, kind in (
            (_SUCCESSORS, "A successor that runs is"),
            (_CONVERTED, "Use a converted checkpoint, such as"),
        ):
            for pattern, model in table.items():
                if re.search(pattern, name.lower()):
                    return f" {kind} {model}."
    return ""
