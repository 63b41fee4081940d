"""From a model's files and a device to an engine. It runs on the thread that will own the device."""

import logging
from typing import NoReturn

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.kernels import Kernels
from vlm.devices.ranks import Ranks, SplitRanks
from vlm.engine.engine import Engine
from vlm.engine.sizing import scheduler_limits, size_pool
from vlm.models.model import Blueprint
from vlm.models.processor import Processor

logger = logging.getLogger(__name__)


def _kernels(blueprint: Blueprint, settings: Settings, device: Device, ranks: Ranks) -> Kernels:
    blueprint.check_fit(device, device.memory().free, ranks.rank, ranks.size)
    kernels = device.kernels(settings, blueprint.architecture.checkpoint_dtype)
    if settings.kernels == "auto" and (note := device.kernel_note()):
        logger.warning("Slow path: %s.", note)
    device.check_kernels(
        kernels, settings, blueprint.shapes(scheduler_limits(settings, device).block_size, ranks), ranks
    )
    return kernels


def build_engine(
    blueprint: Blueprint, processor: Processor, settings: Settings, device: Device, ranks: Ranks
) -> Engine:
    model = blueprint.load(_kernels(blueprint, settings, device, ranks), ranks)
    device.release_memory()
    return Engine(model, processor, device, settings, ranks)


def follow_engine(blueprint: Blueprint, settings: Settings, device: Device, ranks: SplitRanks) -> NoReturn:
    """For the other ranks of a split model. They poll each other at the same points as `build_engine`."""
    share = blueprint.load_share(_kernels(blueprint, settings, device, ranks), ranks)
    device.release_memory()
    size = size_pool(settings, device, share.block_bytes, blueprint.architecture.context, ranks.lowest)
    ranks.follow(share.stack(size.shape))
