"""From a model's files and a device to an engine. It runs on the thread that will own the device."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks, SplitRanks
from vlm.engine.disk_cache import DiskCache
from vlm.engine.engine import Engine
from vlm.engine.sizing import scheduler_limits, size_pool
from vlm.models.batch import Model
from vlm.models.model import Blueprint
from vlm.models.pretrained import Place, is_prequantised
from vlm.models.processor import Processor

logger = logging.getLogger(__name__)


def _place(blueprint: Blueprint, settings: Settings, devices: Sequence[Device], device: Device, ranks: Ranks) -> Place:
    device.make_current()
    kernels = device.kernels(settings, blueprint.architecture.checkpoint_dtype)
    if is_prequantised(blueprint.architecture):
        kernels.bits = None
    if settings.kernels == "auto" and (note := device.kernel_note()):
        logger.warning("Slow path: %s.", note)
    # Only the fused route's decode steps are plain enough to record.
    checked = settings if blueprint.is_fused else replace(settings, enforce_eager=True)
    device.check_kernels(
        kernels, checked, blueprint.shapes(scheduler_limits(settings, devices[0]).block_size, ranks), ranks
    )
    return Place(device, kernels)


def _places(blueprint: Blueprint, settings: Settings, devices: Sequence[Device], ranks: Ranks) -> list[Place]:
    blueprint.check_fit(devices, sum(device.memory().free for device in devices), ranks.rank, ranks.size)
    places = [_place(blueprint, settings, devices, device, ranks) for device in devices]
    devices[0].make_current()
    return places


def build_engine(
    blueprint: Blueprint, processor: Processor, settings: Settings, devices: Sequence[Device], ranks: Ranks
) -> Engine:
    """With several devices, the model's layers are spread over them."""
    model = blueprint.load(_places(blueprint, settings, devices, ranks), ranks)
    for device in devices:
        device.release_memory()
    return Engine(model, processor, devices, settings, ranks, _disk_cache(blueprint, model, settings))


def _disk_cache(blueprint: Blueprint, model: Model, settings: Settings) -> DiskCache | None:
    if not settings.encoder_cache_dir:
        return None
    if model.route == "plain" or not settings.enable_encoder_cache:
        logger.warning("encoder_cache_dir has no effect on the plain route, or with the encoder cache off.")
        return None
    kernels = model.kernels
    identity = repr((blueprint.identity(), model.route, kernels.name, kernels.dtype, kernels.weight_dtype))
    return DiskCache(settings.encoder_cache_dir, settings.encoder_cache_dir_size, identity, kernels.device)


def follow_engine(blueprint: Blueprint, settings: Settings, device: Device, ranks: SplitRanks) -> NoReturn:
    """For the other ranks of a split model. They poll each other at the same points as `build_engine`."""
    share = blueprint.load_share(_places(blueprint, settings, [device], ranks)[0].kernels, ranks)
    device.release_memory()
    size = size_pool(settings, [device], share.block_bytes, blueprint.architecture.context, ranks.lowest)
    ranks.follow(share.stack(size.shape))
