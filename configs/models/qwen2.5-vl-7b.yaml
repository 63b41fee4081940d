version: 1
description: Documents, charts, grounding and Chinese. 17 GB of weights.
model: Qwen/Qwen2.5-VL-7B-Instruct
engine:
  max_model_len: 32768
processor:
  max_pixels: 1003520  # 1,280 tokens an image; the model's own limit allows 16,384
per_device:
  npu:
    block_size: 128
