version: 1
description: The next size up, still for any CPU.
model: HuggingFaceTB/SmolVLM-500M-Instruct
