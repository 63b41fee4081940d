"""Start-up economies that only a process of our own may take."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """torch and transformers make a million objects that live for ever. The collector need never walk them."""
    from vlm.devices.host import share_heaps

    share_heaps()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
