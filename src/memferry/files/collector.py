"""Keeping Python's cycle collector out of loops that make objects for each array."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """With PyTorch imported, the full collection that 20,000 arrays set off takes longer than their load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
