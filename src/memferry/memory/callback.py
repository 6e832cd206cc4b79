"""Memory from two Python functions."""

from collections.abc import Callable
from typing import Any

from memferry.backends.device import Stream
from memferry.memory.buffer import Buffer
from memferry.memory.resource import Resource


class CallbackMemory(Resource):
    """Calls `allocate(nbytes, stream)` for an address, and `free(ptr, nbytes, stream)` to return it.

    The rules are those of `Resource.acquire` and `Resource.release`.
    """

    def __init__(
        self,
        allocate: Callable[[int, Stream | None], Buffer | int],
        free: Callable[[int, int, Stream | None], object],
        *,
        device: Any = None,
        kind: str = "device",
    ) -> None:
        if not (callable(allocate) and callable(free)):
            raise TypeError("allocate and free must be functions")
        super().__init__(device=device, kind=kind)
        self._allocate, self._free = allocate, free

    def acquire(self, nbytes: int, stream: Stream | None) -> Buffer | int:
        return self._allocate(nbytes, stream)

    def release(self, ptr: int, nbytes: int, stream: Stream | None) -> None:
        self._free(ptr, nbytes, stream)
