version: 1
description: Documents and Chinese.
model: Qwen/Qwen2-VL-7B-Instruct
processor:
  max_pixels: 1003520  # 1,280 tokens an image
