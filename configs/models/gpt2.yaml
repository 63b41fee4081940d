version: 1
description: Text only, and it only continues text.
model: openai-community/gpt2
engine:
  prompt_format: bare
