"""The pool that never splits: each block is a slab of its own, kept for the next request of its size."""

from collections.abc import Callable

import cython
from cython.cimports.memferry.backends.base import DEVICE, OK, RAISED
from cython.cimports.memferry.memory.ranges import EXACT, Search, find

from memferry.memory import hooks
from memferry.memory.pool import Pool
from memferry.memory.resource import Resource
from memferry.memory.rounding import FunctionRounding, PageRounding, Power2Rounding, Rounding
from memferry.sizes import Size
from memferry.system.limits import available_bytes


@cython.no_gc_clear
@cython.cclass
class BucketPool(Pool):
    """Keeps whole blocks from `upstream` for reuse, in stream order, in buckets of one rounded size.

    `rounding` is "page" (multiples of `page_size`, and above `large_size` of that), "power2" (powers of
    two up to `linear_cutoff`, multiples of it above) or a function from bytes to bytes. The cache is
    flushed before a new block would leave less than `reserve` of the device's or the host's memory free.
    """

    _rounding: Rounding
    reserve_bytes: int

    def __init__(
        self,
        upstream: Resource,
        *,
        rounding: str | Callable[[int], int] = "page",
        page_size: Size = "4KiB",
        large_size: Size = "2MiB",
        linear_cutoff: Size = "16MiB",
        reserve: Size = "5%",
        max_bytes: Size | None = None,
        max_idle_bytes: Size | None = None,
    ) -> None:
        super().__init__(upstream, max_bytes=max_bytes, max_idle_bytes=max_idle_bytes)
        page_bytes, large_bytes, cutoff_bytes = [
            self.size_of(size) for size in (page_size, large_size, linear_cutoff)
        ]
        if not (page_bytes and large_bytes and cutoff_bytes):
            raise ValueError("page_size, large_size and linear_cutoff cannot be 0")
        if callable(rounding):
            self._rounding = FunctionRounding(rounding)
        elif rounding == "page":
            self._rounding = PageRounding(page_bytes, large_bytes)
        elif rounding == "power2":
            self._rounding = Power2Rounding(cutoff_bytes)
        else:
            raise ValueError(f"rounding must be 'page', 'power2' or a function, not {rounding!r}")
        self.rounding = rounding
        self.reserve_bytes = self.size_of(reserve)
        if 0 < self.reserve_bytes <= 100:
            raise ValueError(f"reserve={reserve} is that many bytes; write a share as '{reserve}%'")

    def size_for(self, nbytes: cython.pointer) -> int:
        return self._rounding.apply(nbytes) or Pool.size_for(self, nbytes)

    def slab_size_for(self, nbytes: int, held_bytes: int) -> int:
        return nbytes

    def make_way(self, arena: cython.pointer, slab_bytes: int) -> int:
        free_bytes = cython.declare(cython.size_t, 0)
        if not self.reserve_bytes:
            return OK
        if self.memory_kind == DEVICE:
            status = self.backend.measure_free(cython.address(free_bytes))
        else:
            self._step_out()
            with cython.gil:
                status = self._measure_host(cython.address(free_bytes))
            self._step_in()
        if not status and free_bytes < slab_bytes + self.reserve_bytes:
            self._shed(True)
        return status

    def _measure_host(self, free_bytes: cython.pointer) -> int:
        try:
            free_bytes[0] = available_bytes()
        except BaseException as error:  # Ctrl-C
            hooks.keep(error)
            return RAISED
        return OK

    def _find(self, arena: cython.pointer, nbytes: int, search: Search) -> cython.pointer:
        return self._arenas.find(arena, nbytes, self.size_class_of(nbytes), EXACT)

    def _find_anywhere(self, arena: cython.pointer, nbytes: int) -> cython.pointer:
        return find(cython.address(arena.recent[self.size_class_of(nbytes)]), nbytes, EXACT)
