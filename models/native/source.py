"""Describes and loads a model of a native family."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import Architecture, WeightCounts, eos_token_ids, model_sampling, usable_context
from vlm.models.loading.adapters import Adapter
from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.files import AdapterFiles, ModelFiles, read_json
from vlm.models.loading.parallel import loading
from vlm.models.loading.preload import Preload
from vlm.models.loading.schemes import quantisation_config, read_scheme
from vlm.models.model import Model, Place
from vlm.models.native.decoder import Decoder
from vlm.models.native.encoder import TowerRunner
from vlm.models.native.families import FAMILIES
from vlm.models.native.model import NativeModel
from vlm.models.native.token_head import TokenHead
from vlm.models.native.vit import Tower
from vlm.models.native.weights import Weights
from vlm.models.native.working_memory import TowerSize
from vlm.models.prompts.options import checked_options
from vlm.models.prompts.per_image import PerImagePreprocessor
from vlm.models.prompts.preprocessor import Preprocessor
from vlm.models.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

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
        self._scheme = read_scheme(quantised) if (quantised := quantisation_config(stored)) else None
        self._parts = parts = FAMILIES[stored["model_type"]].parts(stored, files.folder)
        self.decoder: Decoder | None = parts.decoder
        tower, self._tower_shapes = parts.tower_trace[0], parts.tower_trace[1].shapes
        self._vision_head_size = tower.head_size if tower else None
        self._tower_weights = sum(map(math.prod, self._tower_shapes.values()))
        config, generation = parts.decoder.config, read_json(files.folder / "generation_config.json")
        sections = (stored, stored.get("text_config") or stored.get("llm_config") or {})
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
            stored_bits=min(self._scheme.bits) if self._scheme else None,
            stored_activations=self._scheme.activations if self._scheme else None,
        )
        self.adapters = [self._adapter(path) for path in settings.adapter_paths]

    def weight_counts(self) -> WeightCounts:
        return self._parts.decoder.weight_counts(elsewhere=self._tower_weights)

    def expected_tensors(self) -> tuple[dict[str, Sequence[int]], Callable[[str], str]]:
        decoder = self._parts.decoder
        return decoder.in_layers.shapes | decoder.in_ends.shapes | self._tower_shapes, self._parts.rename

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        shapes = self._parts.decoder.shapes(block_size, ranks, self._vision_head_size)
        return replace(shapes, has_stacks=shapes.has_stacks or bool(self.adapters), is_prequantised=bool(self._scheme))

    def prompt_parts(self, tokenizer_folder: Path) -> tuple[Tokenizer, Preprocessor | None]:
        tokenizer, images = self._load_tokenizer(tokenizer_folder), self._parts.images
        return tokenizer, PerImagePreprocessor(images, tokenizer, self._settings) if images else None

    def weights(self, kernels: Kernels) -> Weights:
        return Weights(self._checkpoint(), kernels, self.adapters)

    def tower_adapters(self) -> dict[int, str]:
        changed = ((number, one) for number, one in enumerate(self.adapters, 1) if one.touches(self._tower_shapes))
        return {number: adapter.identity for number, adapter in changed}

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model:
        (place,), checkpoint, build = places, self._checkpoint(), self._parts.tower
        weights = in_tower = Weights(checkpoint, place.kernels, self.adapters)
        if self._widens_tower(place.kernels):
            in_tower = Weights(checkpoint, place.kernels.in_float32(), self.adapters)

        @cache
        def tower(adapter: int) -> Tower:
            assert build
            checkpoint.check_unchanged()
            return build(replace(in_tower, adapter=self.adapters[adapter - 1] if adapter else None))

        # Where memory is taken only as it is used, so is the tower's: a run with no image never reads it.
        defers = place.device.shares_host_memory and checkpoint.is_cheap_to_keep
        with loading(place.device, self._parts.decoder.layer_bytes) as start:
            adapters = (0, *self.tower_adapters()) if build and not defers else ()
            towers = start(lambda: {adapter: tower(adapter) for adapter in adapters})
            model = NativeModel(self._parts.decoder, replace(weights, start=start), ranks, self.architecture)
            loaded = towers()
        if self._settings.for_device(place.device.kind).may_draft and ranks.size == 1:
            model.token_head = self._token_head(checkpoint, model)
        if self._preload:
            self._preload.discard()
        if not build:
            return model
        model.tower_size, deferred_bytes = self._tower_size(in_tower.kernels), 0
        if defers:
            for name, shape in self._tower_shapes.items():
                checkpoint.check(name, shape)
            each = in_tower.kernels.weight_bytes(getattr(torch, self.architecture.checkpoint_dtype or "float32"))
            deferred_bytes = int(self._tower_weights * each)
        runner = TowerRunner(tower if defers else loaded.__getitem__, in_tower.kernels, place.kernels.dtype)
        model.attach_tower(runner, _INPUTS_AT_ONCE, deferred_bytes)
        return model

    def _token_head(self, checkpoint: Checkpoint, model: NativeModel) -> TokenHead | None:
        parts = self._parts.token_head() if self._parts.token_head else None
        try:
            if parts and checkpoint.has(f"{parts.final_norm}.weight"):
                return TokenHead(parts, Weights(checkpoint, model.kernels), model.ends[0], self.architecture)
        except VlmError as error:  # no answer depends on it
            logger.warning("The model's multi-token head is not used: %s", error)
        return None

    def _widens_tower(self, kernels: Kernels) -> bool:
        is_asked_for = self._settings.for_device(kernels.device.type).dtype == "float16"
        return self._parts.tower_overflows_float16 and kernels.dtype == torch.float16 and not is_asked_for

    def _tower_size(self, kernels: Kernels) -> TowerSize:
        images, options = self._parts.images, self._settings.mm_processor_kwargs or {}
        assert images
        checked = checked_options(options, images.accepted_options(), images.fixed_options())
        most_tokens = min(self.architecture.context, images.most_tokens(checked))
        return TowerSize.of(
            self._tower_shapes.values(), kernels.dtype.itemsize, self._parts.patches_per_token, most_tokens
        )

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._files.weights(), self._parts.rename, self._preload, self._scheme)

    def _adapter(self, path: str) -> Adapter:
        parts, decoder = self._parts, self._parts.decoder
        adapter = Adapter(AdapterFiles(path), self._files, parts.rename)
        traces = (decoder.in_layers, decoder.in_ends, parts.tower_trace[1])
        matrices = {module: one.shapes[f"{module}.weight"] for one in traces for module in one.matrices}
        tables = {f"{module}.weight": shape for module, shape in decoder.tables.items()}
        adapter.check(matrices | decoder.tables, decoder.in_ends.shapes | self._tower_shapes | tables, parts.idle)
        return adapter
