version: 1
description: General, in English and Chinese.
model: OpenGVLab/InternVL3-8B-hf
engine:
  max_model_len: 16384
processor:
  max_patches: 12
