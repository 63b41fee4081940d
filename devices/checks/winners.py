"""Remembers what passed the start-up check, for one card, one model's shapes and one set of versions."""

import hashlib
import logging
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import msgspec

from vlm.core.cache_folder import CacheFolder, usual_cache

logger = logging.getLogger(__name__)

Choices = dict[str, int]  # for each of a candidate's options, the index of its value
_CAPACITY = 2**22


class Winners:
    """One file in the user's cache, which is named by all that its results depend on."""

    def __init__(self, conditions: object) -> None:
        """The kernels' own source is a condition too, so no version's results are read by another."""
        digest = hashlib.sha256(repr(conditions).encode())
        for path in sorted(Path(str(files("vlm.devices"))).rglob("*")):
            if path.suffix in (".py", ".metal"):
                digest.update(path.read_bytes())
        self._folder: CacheFolder | None = None
        self._known: dict[str, Choices] = {}
        self._has_told = False
        try:
            self._folder = CacheFolder(usual_cache("kernels"), ".json", _CAPACITY, "The kernels' checks")
        except OSError as error:
            logger.warning("The kernels' checks are not being saved in %s: %s.", usual_cache("kernels"), error.strerror)
            return
        self._path = self._folder.path(digest.hexdigest())
        with suppress(OSError, msgspec.DecodeError):
            self._known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Choices])
            self._folder.mark_used(self._path)

    def get(self, key: str) -> Choices | None:
        if not (self._known or self._has_told):
            self._has_told = True
            logger.info("Checking and choosing the kernels, once for this card and this shape of model.")
        return self._known.get(key)

    def put(self, key: str, choices: Choices) -> None:
        self._known[key] = choices
        if self._folder:
            self._folder.write(self._path, msgspec.json.encode(self._known))
