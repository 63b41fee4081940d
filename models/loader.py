"""Chooses between a native model and transformers', and loads it onto its devices."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError, SettingsError
from vlm.core.text import format_size
from vlm.core.version import version
from vlm.devices.base import Device
from vlm.devices.kernels import Kernels
from vlm.devices.ranks import Ranks
from vlm.models.loading.configs import Unsupported
from vlm.models.loading.files import ModelFiles, read_json
from vlm.models.loading.identity import digest_of_files
from vlm.models.loading.parallel import loading
from vlm.models.loading.preload import Preload
from vlm.models.loading.schemes import quantisation_config
from vlm.models.model import Place
from vlm.models.native.families import FAMILIES
from vlm.models.native.model import NativeModel
from vlm.models.native.shares import split_heads
from vlm.models.native.source import NativeSource
from vlm.models.prompts.preprocessor import Preprocessor
from vlm.models.prompts.tokenizer import Tokenizer
from vlm.models.prompts.tokenizer_files import read_tokenizer
from vlm.models.source import ModelSource

logger = logging.getLogger(__name__)

_SCALES_OVERHEAD = 1.125  # on a quantised weight's bits
_MIXED_OVERHEAD = 1.35  # where 4-bit groups are small, and the sensitive matrices keep 8 bits


class ModelLoader:
    """Knows all that a model's small files say, and loads its prompts' side and its weights when asked."""

    def __init__(self, settings: Settings, preload: Preload | None = None) -> None:
        """`preload` is for a model that will be loaded whole, in this process."""
        self.settings, self._preload = settings, preload
        self.files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        stored = read_json(self.files.folder / "config.json")
        if settings.quantization == "checkpoint" and not quantisation_config(stored):
            remedy = "On load, vlm can quantise to int8, w8a8, fp8 or int4."
            raise SettingsError(f"'{self.files.name}' is not a quantised checkpoint. {remedy}")
        self.source = self._native_source(stored) or self._transformers_source()
        self.architecture = self.source.architecture
        self.is_fused = self.architecture.route == "fused"

    @cached_property
    def prompt_parts(self) -> tuple[Tokenizer, Preprocessor | None]:
        """The tokenizer and, for a vision model, the preprocessor."""
        return self.source.prompt_parts(self.files.tokenizer_folder(self.settings))

    def transformers_tokenizer(self, folder: Path) -> Any:
        from vlm.models.fallback.tokenizer import load_transformers_tokenizer

        return load_transformers_tokenizer(folder, self.settings.trust_remote_code)

    def kernels(self, device: Device, settings: Settings) -> Kernels:
        """Makes the device's kernels, in a dtype and an arithmetic that suit this model."""
        architecture, dtype = self.architecture, self.architecture.checkpoint_dtype
        if settings.dtype == "auto" and architecture.overflows_float16:
            dtype = "bfloat16"
            settings = settings if dtype in device.dtypes() else replace(settings, dtype="float32")
        return device.kernels(settings, dtype, architecture.is_prequantised, architecture.stored_activations)

    def weight_bytes(self, device: Device, rank: int = 0, ranks: int = 1, bits: int | None = None) -> int:
        """Estimates the memory that one rank's share of the weights takes on this device, or would in `bits`."""
        architecture, heads, counts = self.architecture, self.architecture.heads, self.source.weight_counts()
        kernels = self.kernels(device, self.settings.for_device(device.kind))
        each = kernels.weight_bytes(getattr(torch, architecture.checkpoint_dtype or "float32"))
        bits = bits or architecture.stored_bits or kernels.bits or 0
        packed = counts.quantisable if bits else 0
        keeps_some = bits == 4 and device.kind == "cpu" and not architecture.is_prequantised
        overhead = _MIXED_OVERHEAD if keeps_some else _SCALES_OVERHEAD
        layer_bytes = packed * bits / 8 * overhead + (counts.in_layers - packed) * each
        share = len(split_heads(heads.query, heads.kv, rank, ranks)[0]) / heads.query if self.is_fused else 1 / ranks
        elsewhere = (counts.total - counts.in_layers) * each if rank == 0 else 0
        return int(layer_bytes * share + elsewhere)

    def check_fit(self, devices: Sequence[Device], available: int, rank: int = 0, ranks: int = 1) -> None:
        """Raises a DeviceError unless one rank's share, or a model spread over several devices, fits."""
        device, remedies = devices[0], []
        if (need := self.weight_bytes(device, rank, ranks)) <= available:
            return
        if not device.shares_host_memory:
            count = -(-self.weight_bytes(device) * 5 // (4 * max(1, available // len(devices))))
            count = max(ranks * len(devices) + 1, count)
            remedies.append(f"split it over about {count} devices (--devices {device.kind} -tp {count})")
        room = available * self.settings.max_memory_utilization
        for bits in (8, 4):
            if (size := self.weight_bytes(device, rank, ranks, bits)) <= room:
                rounding = "" if self.architecture.is_prequantised else f"set --quantization int{bits} or "
                copy = "an FP8" if bits == 8 else "an AWQ or GPTQ"
                remedies.append(f"{rounding}use {copy} copy ({format_size(size)})")
        parameters = self.source.weight_counts().total
        remedies.append(
            f"use a model of up to {parameters * room / need / 1e9:.2g}B parameters (this has {parameters / 1e9:.3g}B)"
        )
        raise DeviceError(
            f"The weights need {format_size(need)} on {'+'.join(map(str, devices))}, which has "
            f"{format_size(available)} free. To fit, {'; or '.join(remedies)}."
        )

    def identity(self) -> str:
        """Returns a text that changes when the weights do, or the code that runs them."""
        weights = digest_of_files((self.files.folder / "config.json", *self.files.weights()))
        return repr((weights, version(), self.source.implementation))

    def load_decoder(self, place: Place, ranks: Ranks) -> NativeModel:
        """Loads the decoder with no tower, or a later rank's share of it."""
        assert self.source.decoder
        with loading(place.device, self.source.decoder.layer_bytes) as start:
            weights = replace(self.source.weights(place.kernels), start=start)
            return NativeModel(self.source.decoder, weights, ranks, self.architecture)

    def _native_source(self, stored: dict[str, Any]) -> ModelSource | None:
        if not (family := FAMILIES.get(str(stored.get("model_type")))) or self.settings.route not in ("auto", "fused"):
            return None
        # With one of these keys, a checkpoint is not simply what its model_type says.
        if stored.get("mm_vision_tower") or (stored.get("auto_map") and not family.replaces_own_code):
            return None
        try:
            return NativeSource(self.files, self.settings, stored, self._native_tokenizer, self._preload)
        except Unsupported as reason:
            logger.info("Loading this model through transformers: %s.", reason)
            return None

    def _transformers_source(self) -> ModelSource:
        if self._preload:
            self._preload.discard()
        from vlm.models.fallback.source import TransformersSource

        return TransformersSource(self.files, self.settings)

    def _native_tokenizer(self, folder: Path) -> Tokenizer:
        return native_tokenizer(folder) or Tokenizer.of_transformers(self.transformers_tokenizer(folder))


def native_tokenizer(folder: Path) -> Tokenizer | None:
    """Reads a tokenizer without transformers, if we know what that would make of the folder."""
    if (model_type := read_json(folder / "config.json").get("model_type")) is None:
        return read_tokenizer(folder)
    return read_tokenizer(folder, FAMILIES[model_type].tokenizer) if model_type in FAMILIES else None
