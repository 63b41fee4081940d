version: 1
description: General, and good at documents.
model: HuggingFaceM4/Idefics3-8B-Llama3
engine:
  max_model_len: 16384
