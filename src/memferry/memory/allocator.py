"""The side of a resource that compiled code calls, with or without the GIL."""

import cython
from cython.cimports.memferry.backends.base import NO_MEMORY, MemoryKind
from cython.cimports.memferry.memory.allocator import Block, Tally
from cython.cimports.memferry.system import native

from memferry.backends.base import Backend
from memferry.backends.device import Device


@cython.no_gc
@cython.cclass
class Allocator:
    device: Device
    memory_kind: MemoryKind
    backend: Backend
    pads: bool  # a block owns the bytes up to the next multiple of 256
    reclaims: bool  # when `take` fails, it has reclaimed idle memory already
    tally: Tally
    mutex: native.pthread_mutex_t

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        """Find memory for `block.nbytes`, which is not 0. Only device memory comes with a stream.

        The GIL may be held or not, but it is held if the stream has an owner.
        """
        return NO_MEMORY

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        """Take back a block that work queued on `stream` may still be using."""

    def count_taken(self, nbytes: int) -> None:
        """The caller has locked the counts, as for the others."""
        self.tally.used_bytes += nbytes
        self.tally.peak_bytes = max(self.tally.peak_bytes, self.tally.used_bytes)
        self.tally.live_buffers += 1
        self.tally.total_buffers += 1

    def count_given(self, nbytes: int) -> None:
        self.tally.used_bytes -= nbytes
        self.tally.live_buffers -= 1

    def count_reserved(self, nbytes: int) -> None:
        self.tally.reserved_bytes += nbytes
        self.tally.peak_reserved_bytes = max(self.tally.peak_reserved_bytes, self.tally.reserved_bytes)

    def count_direct(self, nbytes: int, taken: bool) -> None:
        """Count a block that is reserved for just as long as it is used. This takes the mutex."""
        native.lock(cython.address(self.mutex))
        if taken:
            self.count_taken(nbytes)
            self.count_reserved(nbytes)
        else:
            self.count_given(nbytes)
            self.tally.reserved_bytes -= nbytes
        native.unlock(cython.address(self.mutex))

    def slab_of(self, block: cython.pointer) -> Block:
        """The piece of upstream memory that a live block was cut from."""
        return block[0]

    def reserved_now(self) -> int:
        """This takes the mutex."""
        native.lock(cython.address(self.mutex))
        nbytes = self.tally.reserved_bytes
        native.unlock(cython.address(self.mutex))
        return nbytes

    def await_users(self, block: cython.pointer, stream: cython.pointer) -> None:
        """A block that is still `untracked` afterwards may be in use: losing it is safer than freeing it."""
        if block.untracked:
            refused = self.backend.fence() and self.backend.fence()
            # A device that has failed altogether uses no memory any more.
            has_failed = self.backend.synchronize(self.backend.fencing.handle)
            block.untracked = refused and not has_failed
        elif stream:
            self.backend.synchronize(stream.handle)
