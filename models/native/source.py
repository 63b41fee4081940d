"""Describes and loads a model of a native family."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from vlm.configs.settings import Settings
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import Architecture, WeightCounts, eos_token_ids, model_sampling, usable_context
from vlm.models.batch import Features, Model, Place
from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.files import ModelFiles, read_json
from vlm.models.loading.preload import Preload
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import FAMILIES
from vlm.models.native.model import NativeModel
from vlm.models.native.vit import Tower
from vlm.models.native.weights import Weights, survey
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.per_image import PerImagePreprocessor
from vlm.models.prompts.preprocessor import Preprocessor
from vlm.models.prompts.tokenizer import Tokenizer

_INPUTS_AT_ONCE = 16  # of those that a step's budget for images allows


class NativeSource:
    """A model whose decoder, tower and preprocessor are all ours. Making one raises Unsupported if they cannot be."""

    implementation = "native"

    def __init__(
        self,
        files: ModelFiles,
        settings: Settings,
        stored: dict[str, Any],
        load_tokenizer: Callable[[Path], Tokenizer],
        preload: Preload | None,
    ) -> None:
        self._files, self._settings, self._load_tokenizer = files, settings, load_tokenizer
        self._preload = preload
        self._parts = parts = FAMILIES[stored["model_type"]](stored, files.folder)
        self.decoder: Decoder | None = parts.decoder
        tower, self._tower_shapes = survey(parts.tower) if parts.tower else (None, {})
        self._vision_head_size = tower.head_size if tower else None
        self._tower_weights = sum(map(math.prod, self._tower_shapes.values()))
        config, generation = parts.decoder.config, read_json(files.folder / "generation_config.json")
        sections = (stored, stored.get("text_config") or {})
        dtypes = (section.get(name) for section in sections for name in ("dtype", "torch_dtype"))
        self.architecture = Architecture(
            model_type=stored["model_type"],
            route="fused",
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=config.heads,
            vocab_size=config.vocab_size,
            context=usable_context(config.max_position_embeddings, config.rope, settings),
            checkpoint_dtype=next((name for name in dtypes if name in ("float32", "float16", "bfloat16")), None),
            eos_token_ids=eos_token_ids(generation, config.eos_token_id),
            sampling=model_sampling(generation, files.folder),
        )

    def weight_counts(self) -> WeightCounts:
        return self._parts.decoder.weight_counts(elsewhere=self._tower_weights)

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        return self._parts.decoder.shapes(block_size, ranks, self._vision_head_size)

    def prompt_parts(self, tokenizer_folder: Path) -> tuple[Tokenizer, Preprocessor | None]:
        tokenizer, images = self._load_tokenizer(tokenizer_folder), self._parts.images
        return tokenizer, PerImagePreprocessor(images, tokenizer, self._settings) if images else None

    def checkpoint(self) -> Checkpoint:
        expected = {*self._parts.decoder.tensor_shapes, *self._tower_shapes}
        # A base model, saved without its output layer, has no "model." in front.
        prefixes = (("", ""), *self._parts.older_prefixes, ("", "model."), ("", f"{self._parts.decoder.prefix}."))

        def rename(stored: str) -> str:
            names = (new + stored.removeprefix(old) for old, new in prefixes if stored.startswith(old))
            return next((name for name in names if name in expected), stored)

        return Checkpoint(self._files.weights(), rename, self._preload)

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model:
        (place,), checkpoint, dtype = places, self.checkpoint(), self.architecture.checkpoint_dtype
        weights = Weights(checkpoint, place.kernels)
        model = NativeModel(self._parts.decoder, weights, ranks, dtype)
        if self._preload:
            self._preload.discard()
        if not (build := self._parts.tower):
            return model
        if not (place.device.shares_host_memory and checkpoint.is_cheap_to_keep):
            built = build(weights)
            model.attach_tower(lambda inputs: _encode(built, inputs), _INPUTS_AT_ONCE)
            return model

        # Where memory is taken only as it is used, so is the tower's: a run with no image never reads it.
        @cache
        def tower() -> Tower:
            checkpoint.check_unchanged()
            return build(weights)

        for name, shape in self._tower_shapes.items():
            checkpoint.check(name, shape)
        size = self._tower_weights * place.kernels.weight_bytes(getattr(torch, dtype or "float32"))
        model.attach_tower(lambda inputs: _encode(tower(), inputs), _INPUTS_AT_ONCE, deferred_bytes=size)
        return model


def _encode(tower: Tower, inputs: Sequence[EncoderInput]) -> list[Features]:
    """Encodes the inputs in one pass, whichever requests they belong to."""
    tokens, parts = [one.tokens for one in inputs], {}
    for name, rows in tower(inputs).items():
        if len(rows) != sum(tokens):
            raise ValueError(f"the vision tower gave {len(rows)} rows where the processor placed {sum(tokens)}")
        parts[name] = rows.split(tokens)
    # Copies, so that the cache can free each on its own.
    return [{name: rows[index].clone() for name, rows in parts.items()} for index in range(len(inputs))]
