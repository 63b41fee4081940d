"""Warnings about input that was used, but not exactly as asked."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Logs a warning, unless it was logged lately."""
    logger.warning("%s", message)
