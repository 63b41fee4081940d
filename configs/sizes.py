"""How large the shipped configs' models are, so that they can be listed without a download."""

from vlm.configs.settings import MIB

# In billions, rounded, as their publishers give them. `vlm verify --shapes-only` counts a model's own.
_PARAMETERS = """
aria 25 deepseek-vl-1.3b 2.0 emu3-chat 8.8 florence-2-large 0.77 fuyu-8b 9.4 gemma-3-4b 4.3 gemma-4-e2b 5.1
glm-4.1v-9b 10 glm-ocr 0.9 got-ocr2 0.58 gpt2 0.12 granite-docling 0.26 idefics2-8b 8.4 idefics3-8b 8.5
internvl3-8b 7.9 llama-3.2-11b-vision 11 llava-1.5-7b 7.1 llava-1.6-7b 7.6 llava-onevision-7b 8.0 minicpm-v-4.6 1.3
minilm 0.023 mistral-7b 7.2 mistral-small-3.1 24 molmo2-8b 8.7 ms-marco-minilm 0.023 ovis2-2b 2.2 paddleocr-vl 0.96
paligemma2-3b 3.0 pixtral-12b 13 qwen2-7b 7.6 qwen2-vl-7b 8.3 qwen2.5-vl-3b 3.8 qwen2.5-vl-7b 8.3 qwen3-8b 8.2
qwen3-vl-30b-a3b 31 qwen3-vl-8b 8.8 qwen3.5-4b 4.7 qwen3.5-9b 9.7 siglip 0.2 smollm2-135m 0.13 smolvlm-256m 0.26
smolvlm-500m 0.51 smolvlm2-2.2b 2.2
""".split()  # noqa: SIM905
PARAMETERS = {name: round(float(size) * 1e9) for name, size in zip(_PARAMETERS[::2], _PARAMETERS[1::2], strict=True)}


def usual_memory(parameters: int) -> int:
    """Estimates the bytes for weights in 16 bits, a fifth more for the cache and an image, and the program itself."""
    return round(parameters * 2 * 1.2) + 1024 * MIB
