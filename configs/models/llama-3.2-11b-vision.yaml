version: 1
description: General. Gated.
model: meta-llama/Llama-3.2-11B-Vision-Instruct
engine:
  max_model_len: 16384
