"""Two Qwen2.5-VL prompts about images, written as for xLLM. Only the import differs.

python examples/xllm_style.py --model /path/to/Qwen2.5-VL-7B-Instruct --disable_prefix_cache \
    --disable_chunked_prefill --max_seqs_per_batch 4 --devices='npu:0' --enable_shm
"""

import base64
from importlib.resources import files

from vlm import LLM, ArgumentParser, SamplingParams

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PHOTOS = files("vlm.inputs") / "photos"


def formatted(question):
    return (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        f"<|im_start|>user\n{question}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def data_uri(path):
    return "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()


llm = LLM(**vars(ArgumentParser().parse_args()))
prompts = [
    {
        "prompt": formatted(f"{IMAGE}请描述这张图片。"),
        "multi_modal_data": {"image": str(PHOTOS / "cat.jpg")},
    },
    {
        "prompt": formatted(f"{IMAGE}{IMAGE}这两张图片有什么不同？"),
        "multi_modal_data": {"image": [str(PHOTOS / "coffee.jpg"), data_uri(PHOTOS / "rocket.jpg")]},
    },
]

for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=50)):
    print(f"Prompt: {output.prompt!r}")
    print(f"Answer: {output.outputs[0].text!r}")

llm.finish()
