version: 1
description: A mixture of experts with 25B parameters.
model: rhymes-ai/Aria
engine:
  max_model_len: 16384
