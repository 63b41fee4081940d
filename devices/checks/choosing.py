"""Chooses a version of each operation: one that equals the reference on the CPU in float32, in its fastest form."""

import json
import logging
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vlm.core.errors import DeviceError, summary
from vlm.devices.checks.graph_trials import GraphTrial
from vlm.devices.checks.winners import Choices, Winners
from vlm.devices.checks.workloads import Workloads
from vlm.devices.kernels import GRAPHS, OPERATIONS, Kernels
from vlm.devices.layers import Heads, Shapes

logger = logging.getLogger(__name__)

TYPICAL = Shapes(3584, Heads(28, 4, 128), 16, has_windows=True, vision_head_size=80, has_stacks=True)
# Of the largest expected value. The reference starts from the same rounded inputs.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}
_FAILED = 2**31 - 1  # in place of nanoseconds
_WORTH_A_CHANGE = 0.97  # a smaller gain may be noise


@dataclass(frozen=True)
class Candidate:
    """A version of an operation. `options` has the values to try for some of its keywords, the usual one first."""

    name: str
    version: Any
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def given(self, choices: Choices) -> Any:
        """Returns the operation with these values, or else the usual ones."""
        keywords = {option: values[choices.get(option, 0)] for option, values in self.options.items()}
        return partial(self.version, **keywords) if keywords else self.version


Candidates = dict[str, list[Candidate]]  # for each operation, those to try before the reference, fastest first
Stopwatch = Callable[[Callable[[], object]], float]  # returns the seconds that some work takes on the device


@dataclass(frozen=True)
class Tuning:
    """What a check needs to time the options, and to be done only once."""

    winners: Winners
    stopwatch: Stopwatch | None


@torch.inference_mode()
def choose_operations(
    kernels: Kernels, candidates: Candidates, shapes: Shapes, lowest: Callable[[int], int], tuning: Tuning | None = None
) -> None:
    """Gives the kernels the fastest version of each operation that passes on every rank."""
    check, history = _Check(kernels, shapes, lowest, tuning.stopwatch if tuning else None), 0
    for operation in OPERATIONS:
        if not _is_needed(operation, kernels, candidates, shapes):
            continue
        versions = [*candidates.get(operation, ()), Candidate("reference", getattr(check.reference, operation))]
        # Later operations are tried together with the earlier winners, so their results depend on those.
        key, winner = f"{operation} {history:08x}", versions[0]
        choices = _agreed(tuning.winners.get(key), lowest) if tuning else None
        if choices is None:
            winner, choices = check.first_to_pass(operation, versions)
            if tuning and winner is versions[0]:  # a failure is tried again, since its cause may have been mended
                tuning.winners.put(key, choices)
        setattr(kernels, operation, winner.given(choices))
        kernels.operation_names[operation] = winner.name
        history = zlib.crc32(json.dumps([winner.name, choices], sort_keys=True).encode(), history)


def _is_needed(operation: str, kernels: Kernels, candidates: Candidates, shapes: Shapes) -> bool:
    if operation in (*GRAPHS, "fused_qkv", "routing", "expert_sum") and operation not in candidates:
        return False
    names = kernels.operation_names
    # SDPA's calls change with every sequence's length, so no graph could hold them.
    attends, sees = (names.get(name) not in (None, "sdpa", "reference") for name in ("attention", "vision_attention"))
    is_needed = {
        "vision_attention": shapes.vision_head_size,
        "quantised_linear": shapes.bits or shapes.is_prequantised,
        **dict.fromkeys(("scale_rows", "scaled_linear"), shapes.byte_arithmetic),
        **dict.fromkeys(("routing", "grouped_matmul", "expert_sum"), shapes.has_stacks),
        "delta_rule": shapes.delta_heads,
        "graphs": attends,
        "prompt_graphs": attends and names.get("delta_rule") != "reference",
        "tower_graphs": sees,
        "sampler_graphs": kernels.graphs,
    }
    return bool(is_needed.get(operation, True))


def _agreed(choices: Choices | None, lowest: Callable[[int], int]) -> Choices | None:
    """Returns remembered choices, if every rank has the very same."""
    code = 0 if choices is None else 1 + zlib.crc32(json.dumps(choices, sort_keys=True).encode()) // 4
    return choices if lowest(lowest(code) == code) else None


class _Check:
    def __init__(
        self, kernels: Kernels, shapes: Shapes, lowest: Callable[[int], int], stopwatch: Stopwatch | None
    ) -> None:
        self._kernels, self._shapes, self._lowest, self._stopwatch = kernels, shapes, lowest, stopwatch
        self.reference = Kernels(torch.device("cpu"), torch.float32, grow_cache=False)

    def first_to_pass(self, operation: str, versions: Sequence[Candidate]) -> tuple[Candidate, Choices]:
        expected = GraphTrial(self.reference, self._shapes, self._kernels.dtype).run(operation)
        for candidate, following in zip(versions, [*versions[1:], None], strict=True):
            choices, problem = self._fastest(operation, candidate, expected)
            if problem is None:
                return candidate, choices
            failure = f"{operation} ({candidate.name}) failed its check on {self._kernels.device}: {problem}"
            if following:
                logger.warning("%s. Trying %s instead.", failure, following.name)
        raise DeviceError(f"{failure}. Try another dtype, or update the driver and torch.")

    def _fastest(self, operation: str, candidate: Candidate, expected: list[Tensor]) -> tuple[Choices, str | None]:
        """Times one option's values at a time. Returns the best choices, and what is wrong with even those."""

        def kernels_with(choices: Choices) -> Kernels:
            return self._kernels.using(**{operation: candidate.given(choices)})

        @cache
        def problem(**choices: int) -> str | None:
            found = self._problem(kernels_with(choices), operation, expected)
            return None if self._lowest(found is None) else found or "it failed on another rank"

        best = dict.fromkeys(candidate.options, 0)
        for option, values in candidate.options.items() if self._stopwatch else ():
            least = float(_FAILED)
            for choices in [best | {option: index} for index in range(len(values))]:
                time = _FAILED if problem(**choices) else self._nanoseconds(kernels_with(choices), operation, option)
                outcome = problem(**choices) or f"{time / 1e3:,.1f} us"
                logger.debug("%s with %s %s: %s", operation, option, values[choices[option]], outcome)
                if time < least * _WORTH_A_CHANGE:
                    best, least = choices, time
        return best, problem(**best)

    def _problem(self, kernels: Kernels, operation: str, expected: list[Tensor]) -> str | None:
        try:
            results = GraphTrial(kernels, self._shapes, kernels.dtype).run(operation)
            for ours, theirs in zip(results, expected, strict=True):
                if ours.shape != theirs.shape:
                    return f"it gives {list(ours.shape)} where {list(theirs.shape)} is due"
                gap = float((ours.cpu().float() - theirs).abs().max() / theirs.abs().max())
                if math.isnan(gap) or gap > _TOLERANCE[kernels.dtype]:
                    return f"it differs from the reference by {gap:.1%}"
        except Exception as error:
            logger.debug("An operation raised.", exc_info=True)
            return summary(error)
        return None

    def _nanoseconds(self, kernels: Kernels, operation: str, option: str) -> int:
        """Returns the slowest rank's time, so that all choose alike."""
        assert self._stopwatch
        try:
            work = getattr(Workloads(kernels, self._shapes), operation)(option)
            time = min(_FAILED, int(self._stopwatch(work) * 1e9))
        except Exception:
            logger.debug("An operation could not be timed.", exc_info=True)
            time = _FAILED
        return -self._lowest(-time)
