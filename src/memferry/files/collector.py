"""Keeping Python's cycle collector out of loops that make objects for each array.

This raises its threshold, and leaves `gc.disable()` to the user: nobody could tell whose call that had been.
"""

import gc
import os
from contextlib import AbstractContextManager

RAISED_THRESHOLD = 2_000_003  # new objects; no user would choose this number
FEW_ARRAYS = 32

_pauses: set["CollectorPaused"] = set()  # those that raised it


class CollectorPaused:
    """With PyTorch imported, the full collection that 20,000 arrays set off takes longer than their load."""

    def __enter__(self) -> None:
        self._threshold = gc.get_threshold()[0]
        if 0 < self._threshold < RAISED_THRESHOLD:
            _pauses.add(self)
            gc.set_threshold(RAISED_THRESHOLD)

    def __exit__(self, *error: object) -> None:
        if self in _pauses and gc.get_threshold()[0] == RAISED_THRESHOLD:
            gc.set_threshold(self._threshold)
        _pauses.discard(self)


class _Unpaused:
    """Compiled, unlike `nullcontext`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


_UNPAUSED = _Unpaused()


def paused_for(count: int) -> AbstractContextManager[None]:
    """Around the work on so many arrays. For a few, pausing would take longer than it saves."""
    return CollectorPaused() if count > FEW_ARRAYS else _UNPAUSED


def _end_parent_pauses() -> None:
    for pause in list(_pauses):
        pause.__exit__()


os.register_at_fork(after_in_child=_end_parent_pauses)
