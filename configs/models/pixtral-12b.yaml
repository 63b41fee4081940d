version: 1
description: General, at each image's own size.
model: mistral-labs/pixtral-12b
engine:
  max_model_len: 32768
