"""Plain transformers in float32, used as a script would use it. The benchmark runs it beside our engine."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from vlm.configs.settings import Settings
from vlm.core.requests import ChatPrompt, Message
from vlm.devices.base import Device
from vlm.devices.host import usable_cores
from vlm.inputs.decode import decode_image
from vlm.models.architecture import read_architecture
from vlm.models.chat import read_template
from vlm.models.files import ModelFiles
from vlm.models.image_processor import load_processor
from vlm.models.model import auto_class
from vlm.models.tokenizer import load_transformers_tokenizer


class PlainModel:
    def __init__(self, settings: Settings, device: Device) -> None:
        device.activate(settings.threads or usable_cores())
        files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        architecture = read_architecture(files, settings)
        self._settings, self._has_vision = settings, architecture.vision is not None
        tokenizer = load_transformers_tokenizer(files.tokenizer_folder(settings), settings.trust_remote_code)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        self._processor = load_processor(files, architecture, tokenizer) if self._has_vision else tokenizer
        self._template = settings.chat_template and read_template(settings.chat_template)
        self._template = self._template or self._processor.chat_template or tokenizer.chat_template
        disable_progress_bar()
        self._model = (
            auto_class(architecture).from_pretrained(files.folder, dtype=torch.float32).to(device.torch_device)
        )
        self._model.generation_config = GenerationConfig(pad_token_id=tokenizer.pad_token_id)  # greedy, and no EOS

    def generate(self, prompts: Sequence[ChatPrompt], new_tokens: int) -> list[tuple[list[int], list[int]]]:
        """The prompt's and the answer's token ids for one static batch."""
        padding = {"padding": True}
        options = {"processor_kwargs": padding | (self._settings.mm_processor_kwargs or {})}
        inputs = self._processor.apply_chat_template(
            [[self._message(message) for message in prompt.messages] for prompt in prompts],
            chat_template=self._template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **options if self._has_vision else padding,
        ).to(self._model.device)
        with torch.inference_mode():
            outputs = self._model.generate(**inputs, max_new_tokens=new_tokens)
        return [
            (ids[mask.bool()].tolist(), output[len(ids) :].tolist())
            for ids, mask, output in zip(inputs["input_ids"], inputs["attention_mask"], outputs, strict=True)
        ]

    def _message(self, message: Message) -> dict[str, Any]:
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": decode_image(part, self._settings)}
            for part in message.parts
        ]
        return {"role": message.role, "content": parts if self._has_vision else parts[0]["text"]}
