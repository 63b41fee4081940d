version: 1
description: General, with tiles.
model: llava-hf/llava-v1.6-mistral-7b-hf
engine:
  max_model_len: 16384
