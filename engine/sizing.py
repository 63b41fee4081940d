"""Sizes the KV pool and the steps, once the weights are on the device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError
from vlm.core.text import format_size
from vlm.devices.base import Device
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.engine.budget import SchedulerLimits

logger = logging.getLogger(__name__)

_IDLE_TOKENS = 4096  # of finished requests' prefixes, in memory that the rest of the machine could use
_MOST_FOR_STATES = 0.5  # of the budget. Beyond that, fewer sequences run at once


@dataclass(frozen=True)
class PoolSize:
    """The KV pool's shape, and how many of its blocks may hold only finished requests' prefixes."""

    shape: PoolShape
    idle_limit: int | None


def scheduler_limits(settings: Settings, device: Device) -> SchedulerLimits:
    return SchedulerLimits(
        sequences=settings.max_seqs_per_batch or device.limits.sequences,
        tokens=settings.max_tokens_per_batch or device.limits.tokens,
        image_tokens=device.limits.image_tokens,
        block_size=settings.block_size or device.limits.block_size,
        prefix_cache=settings.enable_prefix_cache,
        chunked_prefill=settings.enable_chunked_prefill,
        encoder_cache=settings.enable_encoder_cache,
        encoder_cache_bytes=settings.encoder_cache_size,
    )


def _budget(settings: Settings, device: Device, reserved: int) -> int:
    memory, share = device.memory(), settings.max_memory_utilization
    free = memory.free - reserved
    budget = int(free * share if device.shares_host_memory else free - (1 - share) * memory.total)
    return max(0, min(budget, settings.max_cache_size or budget))


def size_pool(
    settings: Settings,
    devices: Sequence[Device],
    limits: SchedulerLimits,
    specs: Sequence[CacheSpec],
    context: int,
    lowest: Callable[[int], int] = int,
    deferred_bytes: int = 0,
) -> PoolSize:
    """Shares each device's free memory between the recurrent states and the blocks that its layers declare.

    `lowest` polls the ranks of a split model, which must all have the same blocks. `deferred_bytes` of weights have
    yet to be loaded onto the first device.
    """
    block_size, sequences = limits.block_size, limits.sequences
    budgets = [_budget(settings, device, 0 if index else deferred_bytes) for index, device in enumerate(devices)]
    states = [sum(spec.state_bytes for spec in specs if spec.device == index) for index in range(len(devices))]
    for budget, state in zip(budgets, states, strict=True):
        if state:
            sequences = max(1, min(sequences, int(budget * _MOST_FOR_STATES) // state))
    shares = [
        (device, max(0, budget - state * sequences), max(1, sum(s.block_bytes for s in specs if s.device == index)))
        for index, (device, budget, state) in enumerate(zip(devices, budgets, states, strict=True))
    ]
    device, budget, block_bytes = min(shares, key=lambda share: share[1] // share[2])
    idle_blocks = -(-_IDLE_TOKENS // block_size)
    blocks = budget // block_bytes
    if not settings.max_cache_size:
        # More than every sequence at full length could never be in use.
        blocks = min(blocks, sequences * -(-context // block_size) + idle_blocks)
    blocks = lowest(blocks)
    capacity = blocks * block_size
    if capacity < context:
        need = format_size(-(-context // block_size) * block_bytes)
        shortage = f"A context of {context:,} tokens needs a KV cache of {need}, and there is {format_size(budget)}"
        if settings.max_model_len or capacity < 2:
            remedy = "Lower max_model_len, or raise max_cache_size or max_memory_utilization."
            raise DeviceError(f"{shortage} on {device}. {remedy}")
        logger.warning("%s, so the context is cut to %s tokens.", shortage, f"{capacity:,}")
    limits_idle = device.shares_host_memory and not settings.max_cache_size
    return PoolSize(
        PoolShape(blocks, block_size, sequences, min(context, capacity)), idle_blocks if limits_idle else None
    )
