"""Writes a checkpoint of a real model's shape with random weights, for benchmarks without a download."""

import copy
import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.text import format_size
from vlm.models.fallback.config import read_config
from vlm.models.fallback.known_shapes import KNOWN_SHAPES
from vlm.models.fallback.pretrained import build_skeleton
from vlm.models.loading.files import ModelFiles

_SPECIALS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHARD_BYTES = 2**30
_POOL = 2**22 + 1  # random numbers, laid end to end. The odd length keeps rows from repeating


def write_small_files(settings: Settings, folder: Path, corpus: Iterable[str]) -> None:
    """Writes a model's config and tokenizer. `corpus` trains a stand-in, so that prompts keep about their length."""
    if not (shape := KNOWN_SHAPES.get(settings.model.lower())):
        source = ModelFiles(settings.model, settings.revision, settings.trust_remote_code).folder
        weights = shutil.ignore_patterns(".*", "*.safetensors", "*.bin", "*.index.json", "*.gguf", "*.onnx", "*.pt*")
        shutil.copytree(source, folder, ignore=weights, dirs_exist_ok=True)
        return
    vocab_size = shape["text_config"]["vocab_size"]
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    bpe = json.loads(trained.to_str())["model"]
    filler = {f"Ġword{index}": index for index in range(len(bpe["vocab"]), vocab_size - len(_SPECIALS))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=bpe["vocab"] | filler, merges=list(map(tuple, bpe["merges"])))
    tokenizer.add_special_tokens({"additional_special_tokens": _SPECIALS, "eos_token": "<|im_end|>"})
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in markers.items()}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(shape), **ids, dtype="bfloat16")
    config.text_config.bos_token_id = config.text_config.eos_token_id = None
    config.save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
    images["patch_size"] = config.vision_config.patch_size
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


def write_weights(settings: Settings, folder: Path, most_layers: int | None) -> None:
    files = ModelFiles(str(folder), None, False)
    config = read_config(files, replace(settings, model=str(folder)))
    if most_layers:
        _cut_layers(config.pretrained, most_layers)
        config.pretrained.save_pretrained(folder)
    shapes = {name: weight.shape for name, weight in build_skeleton(files, config).named_parameters()}
    dtype = getattr(torch, config.architecture.checkpoint_dtype or "bfloat16")
    if (need := sum(shape.numel() for shape in shapes.values()) * dtype.itemsize) > shutil.disk_usage(folder).free:
        raise VlmError(f"The random weights need {format_size(need)} in {folder}. Point TMPDIR at a larger disk.")
    pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
    shards: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    for number, (name, shape) in enumerate(shapes.items(), start=1):
        if len(shape) == 1:
            shard[name] = torch.full(shape, float("bias" not in name), dtype=dtype)
        else:
            inputs = shape[-1] if ".experts." in name else shape[1:].numel()
            values = (pool.roll(number * 7919) * inputs**-0.5).to(dtype)
            shard[name] = values.repeat(-(-shape.numel() // _POOL))[: shape.numel()].view(shape).clone()
        if number == len(shapes) or sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            save_file(shard, folder / f"model-{number}.safetensors", {"format": "pt"})
            shards, shard = shards | dict.fromkeys(shard, f"model-{number}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def _cut_layers(config: Any, most: int) -> None:
    for part in filter(None, (config.get_text_config(), getattr(config, "vision_config", None))):
        name = "depth" if hasattr(part, "depth") else "num_hidden_layers"
        setattr(part, name, min(most, getattr(part, name)))
        if getattr(part, "layer_types", None):
            part.layer_types = part.layer_types[:most]
        if taps := getattr(part, "deepstack_visual_indexes", None):
            part.deepstack_visual_indexes = list(range(min(most, len(taps))))
