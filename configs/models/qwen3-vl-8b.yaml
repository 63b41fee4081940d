version: 1
description: Documents, screens, grounding and Chinese.
model: Qwen/Qwen3-VL-8B-Instruct
engine:
  max_model_len: 32768
processor:
  max_pixels: 1310720  # 1,280 tokens an image
