"""Loads a model onto a device."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError
from vlm.core.text import format_size
from vlm.devices.base import Device
from vlm.devices.check import Shapes
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads
from vlm.devices.ranks import Ranks
from vlm.models.architecture import Architecture, read_architecture
from vlm.models.checkpoint import Checkpoint
from vlm.models.decoder import Decoder
from vlm.models.files import ModelFiles
from vlm.models.layers import LayerShare, load_layers, split_heads, window_of
from vlm.models.tower import Tower, vision_head_size


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    kernels: Kernels
    decoder: Decoder
    tower: Tower | None


def auto_class(architecture: Architecture) -> Any:
    return AutoModelForImageTextToText if architecture.vision else AutoModelForCausalLM


def build_skeleton(architecture: Architecture) -> Any:
    """transformers' model with no weights: it names the tensors and gives their shapes."""
    with torch.device("meta"):
        return auto_class(architecture).from_config(architecture.config, attn_implementation="eager").eval()


class Blueprint:
    """All that is known of a model before its weights are read. Loading uses it up."""

    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self._files, self._settings = files, settings
        self.architecture = architecture = read_architecture(files, settings)
        self._skeleton = build_skeleton(architecture)
        self.parameters = int(self._skeleton.num_parameters())

    def weight_bytes(self, device: Device, rank: int = 0, ranks: int = 1) -> int:
        kernels = device.kernels(self._settings, self.architecture.checkpoint_dtype)
        heads = self.architecture.heads
        in_layers = sum(weight.numel() for weight in self._skeleton.get_decoder().layers.parameters())
        own = in_layers * len(split_heads(heads, rank, ranks)[0]) // heads.query
        own += self.parameters - in_layers if rank == 0 else 0
        return int(own * kernels.weight_bytes(getattr(torch, self.architecture.checkpoint_dtype or "float32")))

    def check_fit(self, device: Device, available: int, rank: int = 0, ranks: int = 1) -> None:
        if (need := self.weight_bytes(device, rank, ranks)) <= available:
            return
        remedies = ["use a smaller model"]
        if self._settings.dtype == "float32" or (
            device.kind == "cpu" and self.architecture.checkpoint_dtype == "float32"
        ):
            remedies.insert(0, "set --dtype to a 16-bit type")
        if not device.shares_host_memory:
            count = max(ranks + 1, -(-self.weight_bytes(device) * 5 // (4 * max(1, available))))
            remedies.insert(0, f"split it over about {count} devices (--devices {device.kind} -tp {count})")
        raise DeviceError(
            f"The weights need {format_size(need)} on {device}, which has {format_size(available)} free. "
            f"To fit, {', or '.join(remedies)}."
        )

    def shapes(self, block_size: int, ranks: Ranks) -> Shapes:
        decoder, heads = self._skeleton.get_decoder(), self.architecture.heads
        query, kv = split_heads(heads, ranks.rank, ranks.size)
        return Shapes(
            width=decoder.config.hidden_size,
            heads=Heads(len(query), len(kv), heads.size),
            block_size=block_size,
            has_windows=any(map(window_of, decoder.layers)),
            vision_head_size=vision_head_size(self._skeleton, self.architecture.vision),
        )

    def load_share(self, kernels: Kernels, ranks: Ranks) -> LayerShare:
        checkpoint = Checkpoint(self._files.weights(), self._skeleton)
        return load_layers(self._skeleton, checkpoint, kernels, self.architecture.heads, ranks)

    def load(self, kernels: Kernels, ranks: Ranks) -> Model:
        skeleton, architecture = self._skeleton, self.architecture
        checkpoint = Checkpoint(self._files.weights(), skeleton)
        decoder = Decoder(skeleton, checkpoint, kernels, architecture.heads, ranks)
        tower = Tower(skeleton, architecture.vision, checkpoint, kernels) if architecture.vision else None
        return Model(architecture, kernels, decoder, tower)
