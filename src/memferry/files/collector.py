"""Keeping Python's cycle collector out of loops that make objects for each array."""

import gc
import os

_pauses: set["CollectorPaused"] = set()  # those that turned it off


class CollectorPaused:
    """With PyTorch imported, the full collection that 20,000 arrays set off takes longer than their load."""

    def __enter__(self) -> None:
        if gc.isenabled():
            _pauses.add(self)
            gc.disable()

    def __exit__(self, *error: object) -> None:
        if self in _pauses:
            gc.enable()
            _pauses.discard(self)


def _end_parent_pauses() -> None:
    for pause in list(_pauses):
        pause.__exit__()


os.register_at_fork(after_in_child=_end_parent_pauses)
