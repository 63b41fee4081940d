"""One answer in the making, as the scheduler sees it."""

import hashlib
from array import array
from collections.abc import Iterator
from typing import Any

from vlm.models.prepared import PlacedUnit, PreparedPrompt


class Sequence:
    def __init__(self, prompt: PreparedPrompt, needs_every_position: bool = False) -> None:
        self.prompt = prompt
        self.token_ids = list(prompt.token_ids)
        self.needs_every_position = needs_every_position  # then cached blocks cannot stand in for the prompt
        # Prefill, chunks, prefix hits and decode all just move this counter.
        self.computed = 0
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None  # as of its first admission
        self.unbroken = range(0)  # no chunk or cached prefix may end inside these tokens
        self.state: dict[str, Any] = {}  # what the model keeps for it outside the blocks
        self._hashes: list[bytes] = []

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def prompt_length(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def generated(self) -> int:
        return len(self) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= self.computed == len(self) - 1

    @property
    def awaits_choice(self) -> bool:
        return bool(self.blocks) and self.computed == len(self)

    def units_in(self, start: int, end: int) -> Iterator[PlacedUnit]:
        if start < self.prompt_length:
            yield from (placed for placed in self.prompt.units if placed.start < end and start < placed.end)

    def block_hashes(self, block_size: int) -> list[bytes]:
        """One for each full block. It covers the block before, the tokens, and the pixels behind them."""
        for start in range(len(self._hashes) * block_size, len(self) - block_size + 1, block_size):
            digest = hashlib.sha256(self._hashes[-1] if self._hashes else b"")
            digest.update(array("q", self.token_ids[start : start + block_size]))
            for placed in self.units_in(start, start + block_size):
                digest.update(placed.unit.key + placed.start.to_bytes(8))
            self._hashes.append(digest.digest())
        return self._hashes
