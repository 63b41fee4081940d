version: 1
description: Text only.
model: Qwen/Qwen3-8B
