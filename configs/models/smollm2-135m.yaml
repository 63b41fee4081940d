version: 1
description: Text only, and small enough for any CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
