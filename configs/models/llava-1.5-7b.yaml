version: 1
description: General, at 336 pixels.
model: llava-hf/llava-1.5-7b-hf
