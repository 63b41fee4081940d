"""Start-up economies that only a process of our own may take."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 0.0002  # the thread that preloads the weights needs the GIL only briefly, but often


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Speeds up importing torch. Its many objects live for ever, so the collector need never walk them."""
    from vlm.devices.host import share_heaps

    share_heaps()
    gc.disable()
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_interval)
        gc.freeze()
        gc.enable()
