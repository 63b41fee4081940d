version: 1
description: A small general model. Needs the smolvlm2 extra.
model: HuggingFaceTB/SmolVLM2-2.2B-Instruct
