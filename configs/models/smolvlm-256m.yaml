version: 1
description: Small enough for any CPU. Short captions and simple questions.
model: HuggingFaceTB/SmolVLM-256M-Instruct
prompt: Can you describe this image?
