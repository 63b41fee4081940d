version: 1
description: Small, with few tokens an image.
model: openbmb/MiniCPM-V-4.6
engine:
  max_model_len: 32768
