version: 1
description: Reads images as discrete tokens.
model: BAAI/Emu3-Chat-hf
engine:
  max_model_len: 16384
