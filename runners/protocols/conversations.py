"""Keeps conversations, so that a later request can go on from one."""

from collections import Counter
from dataclasses import dataclass, field

from vlm.runners.protocols.schemas import Json

_REFERENCE_BYTES = 64  # by which a stored conversation holds each earlier turn


@dataclass(frozen=True)
class Stored:
    """A response, and the conversation up to its end."""

    response: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # the bytes of each turn, by its response's id
    owner: str | None = None

    def followed_by(self, response: Json, messages: list[Json], size: int, owner: str | None) -> "Stored":
        sizes = self.sizes | {response["id"]: size + _REFERENCE_BYTES * len(self.sizes)}
        return Stored(response, self.messages + messages, sizes, owner)


class ConversationStore:
    """Keeps the most recently used responses that fit in a number of bytes. A turn that several share counts once."""

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._stored: dict[str, Stored] = {}
        self._holders = Counter[str]()

    def add(self, stored: Stored) -> None:
        if sum(stored.sizes.values()) > self._capacity:
            return
        self._room -= sum(size for turn, size in stored.sizes.items() if turn not in self._holders)
        self._holders.update(stored.sizes.keys())
        self._stored[stored.response["id"]] = stored
        while self._room < 0:
            self.remove(next(iter(self._stored)))

    def remove(self, response_id: str) -> None:
        for turn, size in self._stored.pop(response_id).sizes.items():
            self._holders[turn] -= 1
            if not self._holders[turn]:
                del self._holders[turn]
                self._room += size

    def get(self, response_id: str) -> Stored | None:
        if stored := self._stored.pop(response_id, None):
            self._stored[response_id] = stored
        return stored
