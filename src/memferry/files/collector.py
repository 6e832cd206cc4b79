"""Keeping Python's cycle collector out of loops that make objects for each array."""

import gc


class CollectorPaused:
    """With PyTorch imported, the full collection that 20,000 arrays set off takes longer than their load."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._was_enabled:
            gc.enable()
