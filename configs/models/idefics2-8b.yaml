version: 1
description: General.
model: HuggingFaceM4/idefics2-8b
engine:
  max_model_len: 16384
