version: 1
description: Qwen3-VL as a mixture of experts.
model: Qwen/Qwen3-VL-30B-A3B-Instruct
engine:
  max_model_len: 32768
processor:
  max_pixels: 1310720  # 1,280 tokens an image
