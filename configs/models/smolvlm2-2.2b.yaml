version: 1
description: A small general model.
model: HuggingFaceTB/SmolVLM2-2.2B-Instruct
