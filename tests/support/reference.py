"""Plain transformers in float32. It shares no code with vlm."""

from functools import cache, cached_property

import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor


class Reference:
    def __init__(self, name):
        config = transformers.AutoConfig.from_pretrained(name)
        has_vision = hasattr(config, "vision_config")
        self._auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        self.name, self.model_type = name, config.model_type
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @cached_property
    def model(self):
        return self._auto.from_pretrained(self.name, dtype=torch.float32)

    @cached_property
    def _image_processor(self):
        return AutoImageProcessor.from_pretrained(self.name, backend="pil")

    @cached_property
    def _tile_processor(self):
        if self.model_type == "idefics3":
            return transformers.AutoProcessor.from_pretrained(self.name, backend="pil")
        return transformers.Idefics3Processor(self._image_processor, self.tokenizer, image_seq_len=64)

    def chat_text(self, messages):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def inputs(self, text, images=(), **options):
        if not images:
            return dict(self.tokenizer(text, return_tensors="pt"))
        if self.model_type in ("idefics3", "smolvlm"):
            return dict(self._tile_processor(text=text, images=list(images), return_tensors="pt", **options))
        # Qwen's processor does not load without torchvision, so do by hand what it would.
        pixels = self._image_processor(list(images), return_tensors="pt", **options)
        first, *rest = text.split("<|image_pad|>")
        for grid, following in zip(pixels["image_grid_thw"], rest, strict=True):
            first += "<|image_pad|>" * int(grid.prod() // 4) + following
        tokens = self.tokenizer(first, return_tensors="pt")
        is_image = tokens["input_ids"] == self.model.config.image_token_id
        return {**tokens, **pixels, "mm_token_type_ids": is_image.int()}

    @torch.inference_mode()
    def greedy(self, inputs, new_tokens, **options):
        """The answer's token ids, and the log-probabilities [tokens, vocabulary] that they were chosen from."""
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
            **{"eos_token_id": None, "pad_token_id": 0} | options,
        )
        answer = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return answer, torch.cat(output.logits).log_softmax(-1)


@cache
def reference(name):
    return Reference(str(name))


def assert_same_answer(result, inputs, expected, tolerance=2e-4):
    """Token for token, and in every log-probability that the result reports."""
    tokens, logprobs = expected
    assert result.error is None
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.outputs[0].token_ids == tokens
    for ours, theirs in zip(result.outputs[0].logprobs, logprobs, strict=True):
        assert [entry.logprob for entry in ours.values()] == pytest.approx(theirs[list(ours)].tolist(), abs=tolerance)
