"""Fixed-size bins for small requests."""

from collections.abc import Iterable
from dataclasses import replace

import cython
from cython.cimports.memferry.backends.base import OK
from cython.cimports.memferry.memory.allocator import ALIGNMENT, Block
from cython.cimports.memferry.memory.binning import MOST_BINS
from cython.cimports.memferry.system import native

from memferry.memory.adaptors import Adaptor
from memferry.memory.pool import Pool
from memferry.memory.resource import Resource
from memferry.memory.stats import Stats
from memferry.sizes import MiB, Size

SLAB_BYTES, SLAB_BLOCKS = 2 * MiB, 128  # the most for one slab


@cython.no_gc_clear
@cython.cclass
class Binning(Adaptor):
    """Serves each request with a block of the smallest of `bins` that holds it, in stream order.

    Each bin cuts its blocks from its own slabs, so it cannot fragment. Larger requests go to `upstream`.
    The bins share `max_idle_bytes` equally.
    """

    _pools: list[Pool]
    _sizes: list[int]
    _servers: list[cython.p_void]  # each bin's pool, then the upstream

    def __init__(
        self, bins: Iterable[Size], upstream: Resource, *, max_idle_bytes: Size | None = None
    ) -> None:
        self.wrap(upstream)
        self.reclaims = False
        if isinstance(bins, str) or not isinstance(bins, Iterable):
            raise TypeError(f"bins must be a list of sizes, not {bins!r}")
        sizes = sorted({native.round_up(self.size_of(size), ALIGNMENT) for size in bins})
        if not 0 < len(sizes) <= MOST_BINS or not sizes[0]:
            raise ValueError(f"there must be from 1 to {MOST_BINS} bins, and none of size 0")
        self.bins = tuple(sizes)
        share_bytes = None if max_idle_bytes is None else self.size_of(max_idle_bytes) // len(sizes)
        self._pools = [Pool(upstream, max_idle_bytes=share_bytes) for _ in sizes]
        self._count = len(sizes)
        for index, size in enumerate(sizes):
            cython.cast(Pool, self._pools[index]).slab_bytes = (
                min(max(SLAB_BYTES // size, 1), SLAB_BLOCKS) * size
            )
            self._sizes[index] = size
            self._servers[index] = cython.cast(cython.p_void, self._pools[index])
        self._servers[self._count] = cython.cast(cython.p_void, upstream)

    def _bin_of(self, block: cython.pointer) -> int:
        """Also raises the block's size to that of its bin."""
        for index in range(self._count):
            if block.nbytes <= self._sizes[index]:
                block.nbytes = self._sizes[index]
                return index
        return self._count

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        whole = cython.declare(Block, block[0])
        index = self._bin_of(cython.address(whole))
        status = cython.cast(Resource, self._servers[index]).take(cython.address(whole), stream)
        if status == OK:
            block.address, block.token = whole.address, whole.token
            self.count(block.nbytes, True)
        return status

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        whole = cython.declare(Block, block[0])
        index = self._bin_of(cython.address(whole))
        self.count(block.nbytes, False)
        cython.cast(Resource, self._servers[index]).give(cython.address(whole), stream)

    def slab_of(self, block: cython.pointer) -> Block:
        whole = cython.declare(Block, block[0])
        index = self._bin_of(cython.address(whole))
        return cython.cast(Resource, self._servers[index]).slab_of(cython.address(whole))

    def stats(self) -> Stats:
        """As the upstream's, with the bins' free blocks counted as free."""
        stats = super().stats()
        return replace(
            stats, free_bytes=stats.free_bytes + sum([pool.stats().free_bytes for pool in self._pools])
        )

    def trim(self) -> int:
        """Give every slab with no live buffer back upstream. Returns the bytes that were released."""
        before_bytes = self.reserved_now()
        for pool in self._pools:
            pool.trim()
        return before_bytes - min(before_bytes, self.reserved_now())

    def audit(self) -> None:
        """Recount everything from scratch, slowly. Raises AssertionError if the bookkeeping is off."""
        for pool in self._pools:
            pool.audit()
