version: 1
description: One image and a task, such as "caption en" or "detect cat". Gated.
model: google/paligemma2-3b-mix-224
prompt: caption en
engine:
  prompt_format: bare
