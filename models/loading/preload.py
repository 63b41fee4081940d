"""Reads weights on spare cores while the main thread imports torch. It imports none itself.

It is only a head start. For the CPU it packs a decoder's matrices, and the loader takes what is ready. For a card it
brings the files into the system's cache.
"""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlm.configs.settings import Settings
from vlm.devices.compacted import Compacted
from vlm.devices.cpu.compact import compact, huge_pages, panel_bytes, will_compact
from vlm.devices.host import host_memory, usable_cores
from vlm.models.loading.files import folder_on_disk
from vlm.models.loading.tensor_file import Stamp, TensorFile

logger = logging.getLogger(__name__)

Origin = tuple[Stamp, str]  # a tensor's file, and its name there

_LAYER_MARK = "input_layernorm.weight"
_GATED = ("mlp.gate_proj", "mlp.up_proj")
# The projections that a native decoder stacks into each of a layer's matrices.
_MATRICES = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    _GATED,
    ("mlp.down_proj",),
)
_LARGEST_MATRIX = 2**28  # bytes. The loader must wait for the one in hand, and would be quicker on all cores
_MOST_BYTES = 2**31  # more than an import lasts for
_READERS, _READ_AT_ONCE = 4, 2**26
_SHARE_OF_FREE_MEMORY = 0.3  # a larger model waits for the check that it fits


def read_ahead(settings: Settings) -> None:
    """Starts to read the weights from their disk, if they are on one and the cache has room for them."""
    folder = folder_on_disk(settings.model, settings.revision)
    with suppress(OSError):
        sizes = {path: path.stat().st_size for path in sorted(folder.glob("model*.safetensors"))} if folder else {}
        if sum(sizes.values()) <= _SHARE_OF_FREE_MEMORY * host_memory().free:
            parts = [(path, start) for path, size in sizes.items() for start in range(0, size, _READ_AT_ONCE)]
            for first in range(min(_READERS, len(parts))):
                threading.Thread(target=_read, args=(parts[first::_READERS],), name="vlm-read", daemon=True).start()


def _read(parts: Sequence[tuple[Path, int]]) -> None:
    # Sending them nowhere copies nothing, so files that are cached already cost next to no time.
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        for path, start in parts:
            with path.open("rb") as file:
                os.sendfile(nowhere.fileno(), file.fileno(), start, _READ_AT_ONCE)


@dataclass(frozen=True)
class _Stored:
    origin: Origin
    file: TensorFile
    offset: int
    rows: int
    inputs: int


class Preload:
    """A thread that packs matrices until the first one is asked for."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._ready: dict[tuple[Origin, ...], Compacted] = {}
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, args=(paths,), name="vlm-preload", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, settings: Settings) -> "Preload | None":
        """Starts one if the weights are on disk, and likely to be wanted in this form."""
        if settings.route not in ("auto", "fused") or usable_cores() < 2 or not will_compact(settings):
            return None
        folder = folder_on_disk(settings.model, settings.revision)
        return cls(sorted(folder.glob("model*.safetensors"))) if folder else None

    def take(self, origins: Sequence[Origin]) -> Compacted | None:
        """Hands over the matrix that these tensors make when they are stacked, if it is ready."""
        self._is_stopping = True
        self._thread.join()
        return self._ready.pop(tuple(origins), None)

    def discard(self) -> None:
        """Frees whatever was not taken."""
        self.take(())
        self._ready.clear()

    def _run(self, paths: Sequence[Path]) -> None:
        try:
            if sum(path.stat().st_size for path in paths) > _SHARE_OF_FREE_MEMORY * host_memory().free:
                return
            self._pack(list(_matrices(map(TensorFile, paths))))
        except Exception:  # the loader reads the same files, and says what is wrong with them
            logger.debug("The weights could not be preloaded.", exc_info=True)

    def _pack(self, matrices: list[tuple[list[_Stored], bool]]) -> None:
        free, scratch = memoryview(huge_pages(_MOST_BYTES)), memoryview(huge_pages(_LARGEST_MATRIX))
        for parts, gated in matrices:
            rows, inputs, filled = sum(part.rows for part in parts), parts[0].inputs, 0
            if self._is_stopping or (size := panel_bytes(rows, inputs, gated)) > len(free):
                return
            if 2 * rows * inputs > len(scratch):
                continue
            for part in parts:
                part.file.read_into(scratch[filled : (filled := filled + 2 * part.rows * inputs)], part.offset)
            if not (compacted := compact(scratch[:filled], rows, inputs, gated, free[:size])):
                return
            self._ready[tuple(part.origin for part in parts)], free = compacted, free[size:]


def _matrices(files: Iterable[TensorFile]) -> Iterator[tuple[list[_Stored], bool]]:
    """Yields the bfloat16 tensors of each of the decoder's matrices, and whether it is gated."""
    stored, layers = {}, []
    for file in files:
        for name, entry in file.entries.items():
            if name.endswith(_LAYER_MARK):
                layers.append(name.removesuffix(_LAYER_MARK))
            elif entry.dtype == "BF16" and len(entry.shape) == 2:
                stored[name] = _Stored((file.stamp, name), file, entry.offset, *entry.shape)
    for name, tensor in stored.items() if layers else ():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            yield [tensor], False
    for layer in layers:
        for projections in _MATRICES:
            names = [f"{layer}{one}.weight" for one in projections]
            if all(name in stored for name in names):
                yield [stored[name] for name in names], projections is _GATED
