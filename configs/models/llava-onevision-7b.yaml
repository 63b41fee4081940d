version: 1
description: General, and made for several images.
model: llava-hf/llava-onevision-qwen2-7b-ov-hf
