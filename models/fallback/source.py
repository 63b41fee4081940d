"""Describes and loads a model through transformers: all of it, or only the tower over a native decoder."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import WeightCounts
from vlm.models.fallback.capture import UnknownMechanism, capture
from vlm.models.fallback.chat_method import ChatMethod, ChatPreprocessor
from vlm.models.fallback.config import quietly, read_config
from vlm.models.fallback.dual import DualEncoder, DualPreprocessor, dual_tokenizer
from vlm.models.fallback.paged import PagedModel
from vlm.models.fallback.placing import decoder_layers, move_to_devices
from vlm.models.fallback.plain import PlainModel, generators
from vlm.models.fallback.pretrained import build_skeleton, current_names, load_pretrained, open_checkpoint
from vlm.models.fallback.processors import load_processor
from vlm.models.fallback.routes import native_decoder_config
from vlm.models.fallback.tokenizer import load_transformers_tokenizer
from vlm.models.fallback.whole_prompt import WholePromptPreprocessor
from vlm.models.loading.adapters import Adapter
from vlm.models.loading.files import AdapterFiles, ModelFiles
from vlm.models.model import Model, Place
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
        if settings.lora_modules:
            raise SettingsError(
                f"lora_modules needs a native model on the fused route, and '{files.name}' is not. --lora works."
            )
        self._chat = self._chat_method() if self._config.is_remote and self.architecture.generates else None
        self._adapter = self._checked_adapter(settings.lora) if settings.lora else None

    def weight_counts(self) -> WeightCounts:
        weights = [weight for layer in decoder_layers(self._skeleton) for weight in layer.parameters()]
        # Experts are stacked in three dimensions, and are not quantised on load.
        matrices = (weight for weight in weights if weight.ndim == 2 or self.architecture.is_prequantised)
        total = int(self._skeleton.num_parameters())
        return WeightCounts(total, sum(map(Tensor.numel, weights)), sum(map(Tensor.numel, matrices)))

    def expected_tensors(self) -> tuple[dict[str, Sequence[int]], Callable[[str], str]]:
        tied, tensors = self._skeleton.all_tied_weights_keys, self._skeleton.state_dict().items()
        needed = ((name, x) for name, x in tensors if self.architecture.generates or "pooler" not in name)
        return {name: x.shape for name, x in needed if name not in tied}, current_names(self._skeleton)

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        is_packed = bool(self._config.scheme)
        if self.decoder:
            return replace(self.decoder.shapes(block_size, ranks), is_prequantised=is_packed)
        has_windows = bool(getattr(self._config.pretrained.get_text_config(), "sliding_window", None))
        return Shapes(
            self.architecture.width, self.architecture.heads, block_size, has_windows, is_prequantised=is_packed
        )

    @quietly()
    def prompt_parts(self, tokenizer_folder: Path) -> tuple[Tokenizer, Preprocessor | None]:
        source = load_transformers_tokenizer(tokenizer_folder, self._settings.trust_remote_code)
        if self.architecture.is_dual:
            return dual_tokenizer(source, tokenizer_folder), DualPreprocessor(self._files, self._settings)
        if self._chat:
            return (tokenizer := Tokenizer.of_transformers(source)), ChatPreprocessor(
                self._chat, tokenizer, self._settings
            )
        if not self._config.has_vision:
            return Tokenizer.of_transformers(source), None
        vision = WholePromptPreprocessor(self._files, self._config, self._skeleton, source, self._settings)
        return vision.tokenizer, vision

    def weights(self, kernels: Kernels) -> Weights:
        return Weights(open_checkpoint(self._files, self._config, self._skeleton), kernels)

    def tower_adapters(self) -> dict[int, str]:
        return {1: self._adapter.identity} if self._adapter else {}

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model:
        config, kernels = self._config, places[0].kernels
        if self.decoder:
            return self._load_fused(self.decoder, places[0], ranks)
        if len(places) > 1 and self.architecture.is_prequantised:
            raise SettingsError("A quantised checkpoint cannot be spread over devices. Use the 16-bit one.")
        model = load_pretrained(self._files, config, kernels)
        if self._adapter:
            _merge(self._adapter, model, kernels)
        move_to_devices(model, config, places)
        if self.architecture.route == "paged":
            try:
                return PagedModel(model, places)
            except UnknownMechanism as reason:
                logger.warning("Taking the slower plain route: %s.", reason)
        elif config.route_reason and self.architecture.generates:
            logger.info("Taking the plain route: %s.", config.route_reason)
        return (DualEncoder if self.architecture.is_dual else PlainModel)(
            model, config, kernels, len(places), self._chat
        )

    @cached_property
    def _skeleton(self) -> Any:
        return build_skeleton(self._files, self._config)

    def _chat_method(self) -> ChatMethod | None:
        """Returns None if the model's own code can be run through `generate`, and raises if it cannot be run at all."""
        files, model = self._files, self._skeleton
        try:
            source = load_transformers_tokenizer(files.tokenizer_folder(self._settings), trust_remote_code=True)
            Tokenizer.of_transformers(source)  # from now on it keeps typed control tokens as text
        except SettingsError as error:
            raise SettingsError(f"{error}{self._config.instead}") from error
        generate = getattr(model, "generate", None)
        works_alone = generate and "tokenizer" not in inspect.signature(generate).parameters
        chat = ChatMethod.of(model, source, files.folder) if generators(model) else None
        if chat and not (works_alone and self._has_processor(source)):
            return chat
        if not generate:
            problem = "has neither a generate method nor a chat method that vlm can call"
            raise SettingsError(f"The code of '{files.name}' {problem}.{self._config.instead}")
        return None

    def _has_processor(self, tokenizer: Any) -> bool:
        try:
            return bool(load_processor(self._files, self._config, tokenizer))
        except SettingsError:
            return False

    def _checked_adapter(self, path: str) -> Adapter:
        if self.architecture.is_prequantised:
            raise SettingsError(
                "An adapter over a quantised checkpoint needs a native model. Use the 16-bit checkpoint."
            )
        adapter, modules = (
            Adapter(AdapterFiles(path), self._files, current_names(self._skeleton)),
            self._skeleton.named_modules(),
        )
        kinds = nn.Linear | nn.Embedding | nn.Conv2d | nn.Conv3d
        shapes = {name: weight.shape for name, weight in self._skeleton.state_dict().items()}
        adapter.check({name: module.weight.shape for name, module in modules if isinstance(module, kinds)}, shapes)
        return adapter

    def _native_decoder(self) -> Decoder:
        skeleton = self._skeleton
        names = {module: name for name, module in skeleton.named_modules()}
        body, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
        is_tied = head.weight is body.get_input_embeddings().weight
        return Decoder(native_decoder_config(self._config.pretrained), names[body], is_tied, names[head])

    def _load_fused(self, decoder: Decoder, place: Place, ranks: Ranks) -> Model:
        model = NativeModel(decoder, self.weights(place.kernels), ranks, self.architecture)
        if self._config.has_vision:
            wrapper = self._load_wrapper(place, model.ends[0].embedding.rows)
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


def _merge(adapter: Adapter, model: Any, kernels: Kernels) -> None:
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if adapter.touches([f"{path}.{name}"]):
                changed = adapter.merged(path, weight) if name == "weight" else adapter.replacement(f"{path}.{name}")
                assert changed is not None
                setattr(module, name, nn.Parameter(changed.to(kernels.dtype), requires_grad=False))
