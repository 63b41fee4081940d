"""Plain transformers, used as a script would use it. `vlm verify` and `vlm bench` run it beside our engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError, VlmError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Image
from vlm.core.text import format_size
from vlm.devices.base import Device
from vlm.inputs.decode import decode_image
from vlm.models.files import ModelFiles
from vlm.models.image_processor import ImageProcessor
from vlm.models.model import Blueprint, auto_class
from vlm.models.tokenizer import load_transformers_tokenizer

# One of our results, for its formatted prompt, and that prompt's images.
Case = tuple[RequestOutput, Sequence[Image]]


class PlainModel:
    def __init__(self, settings: Settings, device: Device, dtype: torch.dtype = torch.float32) -> None:
        """It checks that the model would fit, and leaves the weights to `load`."""
        self._settings, self._device, self._dtype = settings, device, dtype
        self._files = files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        blueprint = Blueprint(files, settings)
        self._architecture = architecture = blueprint.architecture
        if (need := blueprint.parameters * dtype.itemsize) > (free := device.capacity()):
            raise DeviceError(
                f"Plain transformers needs {format_size(need)} on {device}, which has {format_size(free)}."
            )
        self._tokenizer = tokenizer = load_transformers_tokenizer(
            files.tokenizer_folder(settings), settings.trust_remote_code
        )
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        self._images = ImageProcessor(files, architecture, tokenizer, settings) if architecture.vision else None

    def load(self) -> None:
        self._device.activate(self._settings.threads)
        disable_progress_bar()
        model = auto_class(self._architecture).from_pretrained(self._files.folder, dtype=self._dtype)
        self._model = model.to(self._device.torch_device)
        self._model.generation_config = GenerationConfig(pad_token_id=self._tokenizer.pad_token_id)  # greedy, no EOS

    @torch.inference_mode()
    def generate(self, cases: Sequence[Case], new_tokens: int) -> list[list[int]]:
        """The answers' token ids, for one static batch."""
        outputs = self._model.generate(**self._inputs(cases), max_new_tokens=new_tokens)
        return list(outputs[:, -new_tokens:].tolist())

    @torch.inference_mode()
    def logprobs(self, case: Case) -> Tensor:
        """[tokens, vocabulary], at each step of our answer."""
        answer = case[0].outputs[0].token_ids
        forced = iter(answer)
        output = self._model.generate(
            **self._inputs([case]),
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda *_: [next(forced)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits).float().log_softmax(-1)

    def _inputs(self, cases: Sequence[Case]) -> Any:
        texts, ours = [result.prompt or "" for result, _ in cases], [result.prompt_token_ids for result, _ in cases]
        starts_alone = self._tokenizer.encode(texts[0], add_special_tokens=False)[:2] == ours[0][:2]
        options = {"padding": True, "return_tensors": "pt", "add_special_tokens": not starts_alone}
        if self._images and cases[0][1]:
            pictures = [[decode_image(image, self._settings) for image in images] for _, images in cases]
            inputs = self._images.source(
                text=texts, images=pictures, **options, **self._images.options(cases[0][1][0], {})
            )
        else:
            inputs = self._tokenizer(texts, **options)
        if [
            ids[mask.bool()].tolist() for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        ] != ours:
            raise VlmError("transformers tokenises a prompt differently, so the two cannot be compared.")
        return inputs.to(self._model.device)
