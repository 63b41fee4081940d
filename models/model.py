"""Loads a model onto its devices, by the route that its architecture allows."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError, SettingsError
from vlm.core.text import format_size
from vlm.core.version import version
from vlm.devices.base import Device
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads, Shapes
from vlm.devices.ranks import Ranks
from vlm.models.architecture import read_architecture
from vlm.models.batch import Model
from vlm.models.capture import UnknownMechanism, capture
from vlm.models.checkpoint import Checkpoint
from vlm.models.files import ModelFiles
from vlm.models.fused import FusedModel
from vlm.models.layers import LayerShare, load_layers, split_heads, window_of
from vlm.models.paged import PagedModel
from vlm.models.plain import PlainModel
from vlm.models.pretrained import (
    Place,
    build_skeleton,
    decoder_layers,
    is_prequantised,
    load_pretrained,
    move_to_devices,
)
from vlm.models.tower import Tower, vision_head_size

logger = logging.getLogger(__name__)

_UNITS_AT_ONCE = 16  # of those that a step's budget for images allows


class _Lookup(nn.Module):
    def __init__(self, rows: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = rows


class Blueprint:
    """All that is known of a model before its weights are read. Loading uses it up."""

    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self._files, self._settings = files, settings
        self.architecture = architecture = read_architecture(files, settings)
        self.is_fused = architecture.choice.route == "fused"
        self._skeleton = build_skeleton(files, architecture)
        self.parameters = int(self._skeleton.num_parameters())

    def weight_bytes(self, device: Device, rank: int = 0, ranks: int = 1) -> int:
        architecture, heads = self.architecture, self.architecture.heads
        kernels = device.kernels(self._settings.for_device(device.kind), architecture.checkpoint_dtype)
        each = kernels.weight_bytes(getattr(torch, architecture.checkpoint_dtype or "float32"))
        weights = [weight for layer in decoder_layers(self._skeleton) for weight in layer.parameters()]
        in_layers = sum(weight.numel() for weight in weights)
        bits = 4 if is_prequantised(architecture) else kernels.bits  # the least that a quantised checkpoint could take
        # Experts are stacked in three dimensions, and are not quantised on load.
        packed = (
            sum(weight.numel() for weight in weights if weight.ndim == 2 or is_prequantised(architecture))
            if bits
            else 0
        )
        layer_bytes = packed * (bits or 0) / 8 * 1.125 + (in_layers - packed) * each
        share = len(split_heads(heads, rank, ranks)[0]) / heads.query if self.is_fused else 1 / ranks
        return int(layer_bytes * share + (self.parameters - in_layers) * each * (rank == 0))

    def check_fit(self, devices: Sequence[Device], available: int, rank: int = 0, ranks: int = 1) -> None:
        """Of one rank's share, or of a model whose layers are spread over several devices."""
        device, settings = devices[0], self._settings
        if (need := self.weight_bytes(device, rank, ranks)) <= available:
            return
        remedies = ["use a smaller model"]
        if settings.quantization != "int4":
            remedies.insert(0, f"set --quantization {'int4' if settings.quantization else 'int8 or int4'}")
        if not device.shares_host_memory:
            count = max(
                ranks * len(devices) + 1, -(-self.weight_bytes(device) * 5 // (4 * max(1, available // len(devices))))
            )
            remedies.insert(0, f"split it over about {count} devices (--devices {device.kind} -tp {count})")
        raise DeviceError(
            f"The weights need {format_size(need)} on {'+'.join(map(str, devices))}, which has "
            f"{format_size(available)} free. To fit, {', or '.join(remedies)}."
        )

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        architecture, text = self.architecture, self.architecture.config.get_text_config()
        width, heads = getattr(text, "hidden_size", 64), architecture.heads
        if not self.is_fused:
            return Shapes(width, heads, block_size, has_windows=bool(getattr(text, "sliding_window", None)))
        query, kv = split_heads(heads, ranks.rank, ranks.size)
        has_windows = any(map(window_of, self._skeleton.get_decoder().layers))
        tower = vision_head_size(self._skeleton, architecture.vision)
        return Shapes(width, Heads(len(query), len(kv), heads.size), block_size, has_windows, tower)

    def identity(self) -> str:
        """It changes when the weights may have, or the code that runs them."""
        paths = (self._files.folder / "config.json", *self._files.weights())
        stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return repr((stamps, version(), transformers.__version__))

    def load_share(self, kernels: Kernels, ranks: Ranks) -> LayerShare:
        checkpoint = Checkpoint(self._files.weights(), self._skeleton)
        return load_layers(self._skeleton, checkpoint, kernels, self.architecture.heads, ranks)

    def load(self, places: Sequence[Place], ranks: Ranks) -> Model:
        architecture, kernels = self.architecture, places[0].kernels
        if self.is_fused:
            return self._load_fused(places[0], ranks)
        if len(places) > 1 and is_prequantised(architecture):
            raise SettingsError("A quantised checkpoint cannot be spread over devices. Use the 16-bit one.")
        model = load_pretrained(self._files, architecture, kernels)
        move_to_devices(model, architecture, places)
        if architecture.choice.route == "paged":
            try:
                return PagedModel(model, places)
            except UnknownMechanism as reason:
                logger.warning("Taking the slower plain route: %s.", reason)
        elif architecture.choice.reason and architecture.generates:
            logger.info("Taking the plain route: %s.", architecture.choice.reason)
        return PlainModel(model, architecture, kernels, len(places))

    def _load_fused(self, place: Place, ranks: Ranks) -> Model:
        skeleton, architecture, kernels = self._skeleton, self.architecture, place.kernels
        checkpoint = Checkpoint(self._files.weights(), skeleton)
        model = FusedModel(skeleton, checkpoint, kernels, architecture.heads, ranks)
        if architecture.vision == "whole":
            encode = partial(capture, self._load_wrapper(place, model.embed), kernels)
            model.tower = lambda units: list(map(encode, units))
        elif architecture.vision:
            model.tower = Tower(skeleton, architecture.vision, checkpoint, kernels).encode
            model.units_at_once = _UNITS_AT_ONCE
        return model

    def _load_wrapper(self, place: Place, embed: Callable[[Tensor], Tensor]) -> Any:
        """transformers' model less its decoder's layers, which is enough to build the decoder's inputs."""
        config = copy.deepcopy(self.architecture.config)
        text = config.get_text_config()
        text.num_hidden_layers = 0
        if getattr(text, "layer_types", None):
            text.layer_types = []
        wrapper = load_pretrained(self._files, self.architecture, place.kernels, config)
        wrapper.set_input_embeddings(_Lookup(embed))
        wrapper.set_output_embeddings(nn.Identity())
        move_to_devices(wrapper, self.architecture, [place])
        return wrapper
