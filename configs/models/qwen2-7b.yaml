version: 1
description: Text only.
model: Qwen/Qwen2-7B-Instruct
