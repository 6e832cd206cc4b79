"""Small resources that add one behaviour to another resource."""

from collections.abc import Callable
from dataclasses import replace

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.backends.base import AT_CAP, NO_MEMORY, OK, RAISED
from cython.cimports.memferry.memory.allocator import Block, Tally
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import back_off, now_ns

from memferry.memory import hooks
from memferry.memory.resource import Resource
from memferry.memory.stats import Stats
from memferry.sizes import Size


@cython.no_gc_clear
@cython.cclass
class Adaptor(Resource):
    """Passes every request to `upstream`, and counts its own buffers."""

    _counting: int

    def __init__(self, upstream: Resource) -> None:
        self.wrap(upstream)

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        status = self.upstream.take(block, stream)
        if status == OK:
            self.count(block.nbytes, True)
        return status

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        self.count(block.nbytes, False)
        self.upstream.give(block, stream)

    def slab_of(self, block: cython.pointer) -> Block:
        return self.upstream.slab_of(block)

    def reserved_now(self) -> int:
        return self.upstream.reserved_now()

    def count(self, nbytes: int, taken: bool) -> None:
        self.lock_counts()
        if taken:
            self.count_taken(nbytes)
        else:
            self.count_given(nbytes)
        self.count_more(nbytes, taken)
        self.unlock_counts()

    def lock_counts(self) -> None:
        """They are held for a few instructions, and this takes half as long as a mutex."""
        since_ns = cython.declare(int64_t, 0)
        while not native.exchange64(cython.address(self._counting), 0, 1):
            since_ns = since_ns or now_ns()
            back_off(since_ns)

    def unlock_counts(self) -> None:
        native.store64(cython.address(self._counting), 0)

    def count_more(self, nbytes: int, taken: bool) -> None:
        """For subclasses. The counts are locked."""

    def stats(self) -> Stats:
        """The buffers that passed through here, and the memory that the upstream reserves."""
        self.lock_counts()
        own = cython.declare(Tally, self.tally)
        self.unlock_counts()
        return replace(
            self.upstream.stats(),
            used_bytes=own.used_bytes,
            peak_bytes=own.peak_bytes,
            live_buffers=own.live_buffers,
            total_buffers=own.total_buffers,
        )


@cython.no_gc_clear
@cython.cclass
class Limit(Adaptor):
    """Refuses a request that would bring the live buffers above `max_bytes`."""

    _claimed_bytes: int

    def __init__(self, upstream: Resource, max_bytes: Size) -> None:
        self.wrap(upstream)
        self.max_bytes = self.size_of(max_bytes)
        self.reclaims = False

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        claimed_bytes = native.load64(cython.address(self._claimed_bytes))
        while claimed_bytes + block.nbytes <= self.max_bytes:
            if native.exchange64(
                cython.address(self._claimed_bytes), claimed_bytes, claimed_bytes + block.nbytes
            ):
                status = Adaptor.take(self, block, stream)
                if status:
                    native.add64(cython.address(self._claimed_bytes), -block.nbytes)
                return status
            claimed_bytes = native.load64(cython.address(self._claimed_bytes))
        return AT_CAP

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        Adaptor.give(self, block, stream)
        native.add64(cython.address(self._claimed_bytes), -block.nbytes)


@cython.no_gc_clear
@cython.cclass
class Aligned(Adaptor):
    """Gives addresses that are multiples of `alignment`, a power of two, by asking for that much more."""

    def __init__(self, upstream: Resource, alignment: Size) -> None:
        self.wrap(upstream)
        self.alignment = self.size_of(alignment)
        if not self.alignment or self.alignment & (self.alignment - 1):
            raise ValueError(f"the alignment must be a power of two, not {alignment!r}")
        self.pads = False

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        whole = cython.cast(cython.pointer[Block], calloc(1, cython.sizeof(Block)))
        if not whole:
            return NO_MEMORY
        whole.nbytes = block.nbytes + self.alignment - 1
        status = self.upstream.take(whole, stream)
        if status:
            free(whole)
            return status
        block.address = native.round_up(whole.address, self.alignment)
        block.token = whole
        self.count(block.nbytes, True)
        return OK

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        whole = cython.cast(cython.pointer[Block], block.token)
        whole.untracked = block.untracked
        self.count(block.nbytes, False)
        self.upstream.give(whole, stream)
        free(whole)

    def slab_of(self, block: cython.pointer) -> Block:
        return self.upstream.slab_of(cython.cast(cython.pointer[Block], block.token))


@cython.no_gc_clear
@cython.cclass
class OnFailure(Adaptor):
    """Calls `callback(nbytes)` when `upstream` has no room, even with idle memory reclaimed.

    The request is tried again for as long as the callback returns true.
    """

    def __init__(self, upstream: Resource, callback: Callable[[int], object]) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        self.wrap(upstream)
        self._callback = callback
        self.reclaims = True

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        status = Adaptor.take(self, block, stream)
        if status in (NO_MEMORY, AT_CAP):
            with cython.gil:
                status = self._recover(block, stream, status)
        return status

    def _recover(self, block: cython.pointer, stream: cython.pointer, status: int) -> int:
        try:
            while True:
                self.reclaim(status)
                status = Adaptor.take(self, block, stream)
                if status not in (NO_MEMORY, AT_CAP) or not self._callback(block.nbytes):
                    return status
        except BaseException as error:
            hooks.keep(error)
            return RAISED
