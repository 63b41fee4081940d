version: 1
description: Documents, charts, grounding and Chinese. 7.5 GB of weights.
model: Qwen/Qwen2.5-VL-3B-Instruct
engine:
  max_model_len: 32768
processor:
  max_pixels: 1003520  # 1,280 tokens an image
