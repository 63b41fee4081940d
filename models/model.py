"""Loads a model onto a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from vlm.core.errors import DeviceError
from vlm.core.text import format_size
from vlm.devices.base import Device
from vlm.devices.kernels import Kernels
from vlm.models.architecture import Architecture
from vlm.models.checkpoint import Checkpoint
from vlm.models.decoder import Decoder
from vlm.models.tower import Tower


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


def check_fit(skeleton: Any, architecture: Architecture, device: Device, kernels: Kernels) -> None:
    stored = getattr(torch, architecture.checkpoint_dtype or "float32")
    need, free = skeleton.num_parameters() * kernels.weight_bytes(stored), device.memory().free
    if need > free:
        raise DeviceError(
            f"The weights need {format_size(need)} at {kernels.weight_bytes(stored) * 8} bits each, and {device} has "
            f"{format_size(free)} free. Use a smaller model or dtype, or a larger device."
        )


def load_model(skeleton: Any, architecture: Architecture, weights: Sequence[Path], kernels: Kernels) -> Model:
    checkpoint = Checkpoint(weights, skeleton)
    decoder = Decoder(skeleton, checkpoint, kernels, architecture.heads)
    tower = Tower(skeleton, architecture.vision, checkpoint, kernels) if architecture.vision else None
    return Model(architecture, kernels, decoder, tower)
