"""Describes and loads a model through transformers: all of it, or only the tower over a native decoder."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import WeightCounts
from vlm.models.batch import Model, Place
from vlm.models.fallback.capture import UnknownMechanism, capture
from vlm.models.fallback.config import read_config
from vlm.models.fallback.paged import PagedModel
from vlm.models.fallback.plain import PlainModel
from vlm.models.fallback.pretrained import build_skeleton, decoder_layers, load_pretrained, move_to_devices
from vlm.models.fallback.routes import native_decoder_config
from vlm.models.fallback.tokenizer import load_transformers_tokenizer
from vlm.models.fallback.whole_prompt import WholePromptPreprocessor
from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.files import ModelFiles
from vlm.models.native.decoder import Decoder
from vlm.models.native.model import NativeModel
from vlm.models.native.weights import Weights
from vlm.models.prompts.preprocessor import Preprocessor
from vlm.models.prompts.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class _Lookup(nn.Module):
    def __init__(self, rows: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = rows


class TransformersSource:
    """Describes and loads any model that is not wholly native."""

    implementation = f"transformers {transformers.__version__}"

    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self._files, self._settings = files, settings
        self._config = read_config(files, settings)
        self.architecture = self._config.architecture
        self.decoder = self._native_decoder() if self.architecture.route == "fused" else None

    def weight_counts(self) -> WeightCounts:
        weights = [weight for layer in decoder_layers(self._skeleton) for weight in layer.parameters()]
        # Experts are stacked in three dimensions, and are not quantised on load.
        matrices = (weight for weight in weights if weight.ndim == 2 or self.architecture.is_prequantised)
        total = int(self._skeleton.num_parameters())
        return WeightCounts(total, sum(map(Tensor.numel, weights)), sum(map(Tensor.numel, matrices)))

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        if self.decoder:
            return self.decoder.shapes(block_size, ranks)
        has_windows = bool(getattr(self._config.pretrained.get_text_config(), "sliding_window", None))
        return Shapes(self.architecture.width, self.architecture.heads, block_size, has_windows)

    def prompt_parts(self, tokenizer_folder: Path) -> tuple[Tokenizer, Preprocessor | None]:
        source = load_transformers_tokenizer(tokenizer_folder, self._settings.trust_remote_code)
        if not self._config.has_vision:
            return Tokenizer.of_transformers(source), None
        vision = WholePromptPreprocessor(self._files, self._config, self._skeleton, source, self._settings)
        return vision.tokenizer, vision

    def checkpoint(self) -> Checkpoint:
        skeleton, expected = self._skeleton, self._skeleton.state_dict()
        rules = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]

        def rename(stored: str) -> str:
            if stored in expected:
                return stored
            return str(rename_source_key(stored, rules, [], skeleton.base_model_prefix, expected)[0])

        return Checkpoint(self._files.weights(), rename)

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model:
        config, kernels = self._config, places[0].kernels
        if self.decoder:
            return self._load_fused(self.decoder, places[0], ranks)
        if len(places) > 1 and self.architecture.is_prequantised:
            raise SettingsError("A quantised checkpoint cannot be spread over devices. Use the 16-bit one.")
        model = load_pretrained(self._files, config, kernels)
        move_to_devices(model, config, places)
        if self.architecture.route == "paged":
            try:
                return PagedModel(model, places)
            except UnknownMechanism as reason:
                logger.warning("Taking the slower plain route: %s.", reason)
        elif config.route_reason and self.architecture.generates:
            logger.info("Taking the plain route: %s.", config.route_reason)
        return PlainModel(model, config, kernels, len(places))

    @cached_property
    def _skeleton(self) -> Any:
        return build_skeleton(self._files, self._config)

    def _native_decoder(self) -> Decoder:
        skeleton = self._skeleton
        names = {module: name for name, module in skeleton.named_modules()}
        body, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
        is_tied = head.weight is body.get_input_embeddings().weight
        return Decoder(native_decoder_config(self._config.pretrained), names[body], is_tied, names[head])

    def _load_fused(self, decoder: Decoder, place: Place, ranks: Ranks) -> Model:
        weights = Weights(self.checkpoint(), place.kernels)
        model = NativeModel(decoder, weights, ranks, self.architecture.checkpoint_dtype)
        if self._config.has_vision:
            wrapper = self._load_wrapper(place, model.ends.embedding.rows)
            model.attach_tower(lambda inputs: [capture(wrapper, place.kernels, one) for one in inputs])
        return model

    def _load_wrapper(self, place: Place, embed: Callable[[Tensor], Tensor]) -> Any:
        """Loads transformers' model less its decoder's layers, which is enough to build the decoder's inputs."""
        pretrained = copy.deepcopy(self._config.pretrained)
        text = pretrained.get_text_config()
        text.num_hidden_layers = 0
        if getattr(text, "layer_types", None):
            text.layer_types = []
        wrapper = load_pretrained(self._files, self._config, place.kernels, pretrained)
        wrapper.set_input_embeddings(_Lookup(embed))
        wrapper.set_output_embeddings(nn.Identity())
        move_to_devices(wrapper, self._config, [place])
        return wrapper
