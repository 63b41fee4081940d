"""The start-up check: each of an accelerator's operations against the reference on the CPU in float32."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vlm.core.errors import DeviceError, summary
from vlm.devices.layers import Heads, Shapes
from vlm.devices.operations import Candidates, Operations
from vlm.devices.trials import Trial

logger = logging.getLogger(__name__)

# Of the largest expected value. The reference starts from the same rounded inputs.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}


TYPICAL = Shapes(3584, Heads(28, 4, 128), 16, has_windows=True, vision_head_size=80, has_stacks=True)


def _problem(trial: Callable[[], list[Tensor]], expected: list[Tensor], tolerance: float) -> str | None:
    try:
        for ours, theirs in zip(trial(), expected, strict=True):
            if ours.shape != theirs.shape:
                return f"it gives {list(ours.shape)} where {list(theirs.shape)} is due"
            gap = float((ours.cpu().float() - theirs).abs().max() / theirs.abs().max())
            if math.isnan(gap) or gap > tolerance:
                return f"it differs from the reference by {gap:.1%}"
    except Exception as error:
        logger.debug("An operation raised.", exc_info=True)
        return summary(error)
    return None


@torch.inference_mode()
def choose_operations(
    candidates: Candidates, shapes: Shapes, dtype: torch.dtype, device: torch.device, lowest: Callable[[int], int]
) -> tuple[Operations, dict[str, str]]:
    """Returns the fastest version of each operation that passes on every rank, and their names."""
    reference, chosen, names = Operations(), Operations(), {}
    is_needed = {
        "vision_attention": shapes.vision_head_size,
        "quantised_linear": shapes.bits or shapes.is_prequantised,
        "grouped_product": shapes.has_stacks,
        "delta_rule": shapes.delta_heads,
    }
    for operation, plain in vars(reference).items():
        if not is_needed.get(operation, True):
            continue
        versions: list[tuple[str, Any]] = [*candidates.get(operation, ()), ("reference", plain)]
        planned = (chosen.attention, chosen.delta_rule) if shapes.delta_heads else (chosen.attention,)
        if operation == "graphs" and (len(versions) == 1 or not all(hasattr(one, "refill") for one in planned)):
            continue
        expected = getattr(Trial(shapes, dtype, torch.float32, torch.device("cpu")), operation)(reference)
        for (name, version), following in zip(versions, [*versions[1:], None], strict=True):
            trying, trial = replace(chosen, **{operation: version}), Trial(shapes, dtype, dtype, device)
            problem = _problem(lambda: getattr(trial, operation)(trying), expected, _TOLERANCE[dtype])  # noqa: B023
            if lowest(problem is None):
                chosen, names[operation] = trying, name
                break
            failure = f"{operation} ({name}) failed its check on {device}: {problem or 'it failed on another rank'}"
            if following is None:
                raise DeviceError(f"{failure}. Try another dtype, or update the driver and torch.")
            logger.warning("%s. Trying %s instead.", failure, following[0])
    return chosen, names
