"""What the engine needs from any device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.core.version import versions
from vlm.devices import batched, sampling
from vlm.devices.checks.choosing import Candidate, Candidates, Stopwatch, Tuning, choose_operations
from vlm.devices.checks.winners import Winners
from vlm.devices.host import Memory, usable_cores
from vlm.devices.kernels import GRAPHS, Kernels
from vlm.devices.layers import ByteFormat, Shapes
from vlm.devices.matmul import multiply_packed
from vlm.devices.ranks import Ranks
from vlm.devices.scaled import FP8

BYTE_FORMATS: dict[str, ByteFormat] = {"w8a8": "int8", "fp8": "float8"}  # by --quantization
_ADDITIONS = ("packed", "graphs")  # in the kernels' name, but not for --kernels


class Missing(Exception):
    """There is no device of this kind. The message says why, and how to get one."""

    def __init__(self, reason: str, has_hardware: bool = False) -> None:
        """With `has_hardware`, the machine seems to have one, and only its set-up is at fault."""
        super().__init__(reason)
        self.has_hardware = has_hardware


@dataclass(frozen=True)
class StepLimits:
    """The usual size of a step on one kind of device."""

    sequences: int
    tokens: int
    image_tokens: int  # how much the vision tower may encode between two decode steps
    block_size: int = 16


class Device(ABC):
    """One card or one share of the CPU: its memory, its dtypes and its kernels."""

    kind: ClassVar[str]
    # Memory that the rest of the machine needs too is taken only as it is used.
    shares_host_memory: ClassVar[bool] = False
    limits: ClassVar[StepLimits] = StepLimits(sequences=256, tokens=8192, image_tokens=4096)
    collectives: ClassVar[str | None] = None  # its torch.distributed back end
    needs_own_process: ClassVar[bool] = True  # or the front end's Python would keep the card waiting
    needs_few_shapes: ClassVar[bool] = False
    has_queue: ClassVar[bool] = False  # the host can upload and start a step while the one before runs
    has_fp8_cache: ClassVar[bool] = False
    has_packed_matmuls: ClassVar[bool] = False  # torch's int8 and int4 kernels
    # A rough guess, used only to share requests between replicas of different kinds. Their queues correct it.
    relative_speed: ClassVar[float] = 50

    def __init__(self, index: int = 0) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    @property
    def torch_device(self) -> torch.device:
        return torch.device(str(self))

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """Returns how many there are, at least 1, or raises Missing."""

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def dtypes(self) -> tuple[str, ...]: ...

    def byte_formats(self) -> tuple[ByteFormat, ...]:
        """Returns the 8-bit formats that a card's matrix units multiply in."""
        return ()

    def driver(self) -> str:
        """Returns what can be known of the driver's version, since the kernels' checks hold only for one."""
        return ""

    def stopwatch(self) -> Stopwatch | None:
        """Returns a way to time the kernels, if they have options."""
        return None

    def capacity(self) -> int:
        """Returns the memory to plan with, without claiming any of the device for this process."""
        return self.memory().free

    def activate(self, threads: int | None) -> None:
        """Prepares the device. It is the first call on the thread that will own it."""
        torch.set_num_threads(threads or usable_cores())
        self.make_current()

    def make_current(self) -> None:  # noqa: B027 (not every kind has the notion)
        """Kernels launch on the thread's current device."""

    def release_memory(self) -> None:  # noqa: B027 (not every device holds any back)
        """Hands freed tensors back to the system."""

    def kernel_names(self) -> tuple[str, ...]:
        """Returns the names of the device's kernels, fastest first."""
        return ("sdpa", "reference")

    def kernel_note(self) -> str | None:
        """Says why the kernels are slower than they could be."""
        return None

    def faster_arithmetic(self) -> dict[str, str]:
        """Returns the flags that trade a little accuracy for speed here, fastest first, with their instructions."""
        return {}

    def faults(self) -> list[str]:
        """Returns what is wrong with the set-up, each with its remedy."""
        return [note] if (note := self.kernel_note()) else []

    def kernels(
        self, settings: Settings, checkpoint_dtype: str | None, is_prequantised: bool = False,
        stored_activations: ByteFormat | None = None,
    ) -> Kernels:  # fmt: skip
        """Makes the device's kernels. They use the reference operations until `check_kernels` has chosen."""
        kernels = self._kernels(settings, checkpoint_dtype)
        self._choose_rounding(kernels, settings.quantization or "", is_prequantised, stored_activations)
        if (name := settings.kv_cache_dtype) != "auto":
            if name not in (
                available := (*self.dtypes(), *["fp8"] * self.has_fp8_cache, *["int8"] * kernels.has_int8_cache)
            ):
                raise SettingsError(f"{self} has no kv_cache_dtype {name}. Use one of {', '.join(available)}.")
            cache_dtype = FP8 if name == "fp8" else getattr(torch, name)
            kernels.cache_dtype = None if cache_dtype == kernels.dtype else cache_dtype
        return kernels

    def _choose_rounding(self, kernels: Kernels, name: str, is_prequantised: bool, stored: ByteFormat | None) -> None:
        """Decides what --quantization does here, and leaves a note where that is not what was asked for."""
        wanted, formats = BYTE_FORMATS.get(name), self.byte_formats()
        if wanted == "int8" and not (wanted in formats or kernels.quantises_activations):
            needs = "the CPU's compiled kernels, an NVIDIA card from Ampere on, or an Ascend A2 or later"
            raise SettingsError(f"quantization w8a8 needs {needs}. Elsewhere, use int8.")
        if not is_prequantised:
            kernels.bits = {"int8": 8, "w8a8": 8, "fp8": 8, "int4": 4}.get(name)
            kernels.byte_arithmetic = wanted if wanted in formats else None
            if name == "fp8" and wanted not in formats:
                kernels.rounding_note = f"{self} has no FP8 arithmetic, so the weights are rounded to int8"
            return
        kernels.bits = 8 if kernels.quantises_activations else None  # for what the checkpoint left alone
        # Unless its makers smoothed the activations, int8 would cost too much accuracy. FP8 costs little.
        usual = stored if stored == "float8" and stored in formats else None
        asked = stored if stored == wanted and stored in formats else None
        kernels.byte_arithmetic = {"w8a8": asked, "int8": None}.get(name, usual)
        is_used = kernels.byte_arithmetic or kernels.quantises_activations or (name == "int8" and usual)
        if name in ("int8", "int4", "w8a8") and not is_used:
            kernels.rounding_note = "quantization has no effect: the model is quantised already"

    def _kernels(self, settings: Settings, checkpoint_dtype: str | None) -> Kernels:
        self._kernel_name(settings.kernels)
        wanted = settings.dtype if settings.compute_dtype == "auto" else settings.compute_dtype
        if settings.dtype not in ("auto", wanted):
            raise SettingsError(f"On {self}, dtype and compute_dtype are the same thing. Set only one of them.")
        dtype = getattr(torch, self._choose_dtype(wanted, checkpoint_dtype))
        return Kernels(self.torch_device, dtype, self.shares_host_memory, few_shapes=self.needs_few_shapes)

    def check_kernels(self, kernels: Kernels, settings: Settings, shapes: Shapes, ranks: Ranks) -> None:
        """Gives the kernels the fastest operations that work here."""
        names = self.kernel_names()
        allowed = names[names.index(self._kernel_name(settings.kernels)) :]
        forms = {name: getattr(kernels, name) for name in ("bits", "cache_dtype", "byte_arithmetic")}
        kernels.checked = shapes = replace(shapes, **forms)
        candidates = self._fused_operations(shapes, kernels.dtype) if allowed[0] not in ("sdpa", "reference") else {}
        if "sdpa" in allowed:
            candidates.setdefault("attention", []).append(Candidate("sdpa", batched.BatchedAttention))
            candidates.setdefault("vision_attention", []).append(Candidate("sdpa", batched.BatchedWithin))
            candidates.setdefault("top_p", []).append(Candidate("histograms", sampling.by_histograms))
            if self.has_packed_matmuls:
                candidates.setdefault("quantised_linear", []).append(Candidate("packed", multiply_packed))
        if settings.enforce_eager:
            candidates = {operation: own for operation, own in candidates.items() if operation not in GRAPHS}
        tuning = None
        if settings.tune_kernels:
            offered = {operation: own[0].name for operation, own in candidates.items() if operation not in GRAPHS}
            conditions = self.name(), self.driver(), versions(), kernels.dtype, shapes, offered, ranks.rank, ranks.size
            tuning = Tuning(Winners(conditions), self.stopwatch())
        choose_operations(kernels, candidates, shapes, ranks.lowest, tuning)
        kernels.name = " + ".join(name for name in (*names, *_ADDITIONS) if name in kernels.operation_names.values())

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        return {}

    def _kernel_name(self, name: str) -> str:
        available = self.kernel_names()
        if name not in ("auto", *available):
            raise SettingsError(f"kernels '{name}' cannot run on {self}, which has: {', '.join(available)}.")
        return available[0] if name == "auto" else name

    def _choose_dtype(self, dtype: str, checkpoint_dtype: str | None) -> str:
        available = self.dtypes()
        if dtype == "auto":
            # A float32 checkpoint goes to bfloat16, which keeps its range.
            return next(
                name for name in (checkpoint_dtype, "bfloat16", "float16") if name != "float32" and name in available
            )
        if dtype not in available:
            raise SettingsError(f"{self} ({self.name()}) has no {dtype}. Use one of {', '.join(available)}.")
        return dtype
