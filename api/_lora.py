"""vLLM's way to name an adapter for a call."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter. With no path, `lora_name` is one of the LLM's `lora_modules`. The id is not needed."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: Any = None
    base_model_name: str | None = None
