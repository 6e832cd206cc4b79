"""A `with` block that Ctrl-C cannot leave half entered.

Python 3.14 may run a signal's handler after `__enter__` has returned and before the block is protected, so
that `__exit__` is never called and a lock stays held. Compiled code has no such gap, and needs none of this.
"""

from contextlib import AbstractContextManager
from typing import Any


class Guarded:
    """Use it only as `with Guarded(lock):`, so that an interruption drops the last reference to it."""

    _is_inside = False

    def __init__(self, manager: AbstractContextManager[Any, None]) -> None:
        self._manager = manager

    def __enter__(self) -> None:
        self._manager.__enter__()
        self._is_inside = True

    def __exit__(self, *error: Any) -> None:
        self._is_inside = False
        self._manager.__exit__(*error)

    def __del__(self) -> None:
        if self._is_inside:
            self.__exit__(None, None, None)
