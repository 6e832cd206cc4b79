"""A resource hands out buffers; a buffer goes back to the resource that it came from."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.memferry.backends.base import (
    AT_CAP,
    CAPTURING,
    DEVICE,
    HOST,
    NO_MEMORY,
    OK,
    PINNED,
    MemoryKind,
    StreamRef,
)
from cython.cimports.memferry.memory.resource import Block, BufferRequest, Tally
from cython.cimports.memferry.system import native

from memferry.backends.base import Backend
from memferry.backends.device import Device, Stream
from memferry.errors import OutOfMemory
from memferry.memory.stats import Stats
from memferry.sizes import LARGEST, Size, format_size, parse_size
from memferry.system.limits import memory_bytes

KIND_NAMES = {HOST: "host", PINNED: "pinned", DEVICE: "device"}
LARGEST_BYTES = cython.declare(cython.size_t, LARGEST)

# Filled in by the layers above.
before_trim: list[Callable[[], object]] = []
foreign_caches: list[Callable[[], object]] = []
view_makers: list[Callable[[Buffer, Any, Any], Any]] = []

trimmable: weakref.WeakSet[Resource] = weakref.WeakSet()
_postponed = cython.declare(list, [])


def trim() -> int:
    """Make every resource give its idle memory back. Returns the bytes that were released."""
    for step in before_trim:
        step()
    _release_postponed()
    return sum(resource.trim() for resource in list(trimmable))


@cython.no_gc
@cython.cclass
class Resource:
    """A source of device, pinned or host memory. Threads may share it."""

    device: Device
    upstream: Resource
    memory_kind: MemoryKind
    backend: Backend
    tally: Tally
    mutex: native.pthread_mutex_t

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        """Find memory for `block.nbytes`, which is not 0. Only device memory comes with a stream.

        The GIL may be held or not, but it is held if the stream has an owner.
        """
        return NO_MEMORY

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        """Take back a block that work queued on `stream` may still be using."""

    def place(self, device: Device | None, kind: MemoryKind) -> int:
        self.memory_kind = kind
        if device is not None:
            self.device = device
            self.backend = device.started()
        trimmable.add(self)
        return 0

    def count_taken(self, nbytes: int) -> None:
        """The caller holds the mutex, as for the other counts."""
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

    def __repr__(self) -> str:
        where = "" if self.device is None else f" for {self.device}"
        return f"<{type(self).__name__} of {self.kind} memory{where}>"

    @property
    def kind(self) -> str:
        """One of "device", "pinned" and "host"."""
        return KIND_NAMES[self.memory_kind]

    def allocate(self, nbytes: Size, stream: Any = None) -> Buffer:
        """A buffer of undefined content, aligned to 256 bytes.

        Device memory may be used by later work on `stream` (by default, the device's default stream).
        Pinned and host memory may be used at once. Raises `OutOfMemory` if, with everything idle
        reclaimed, there is no room.
        """
        size = self.size_of(nbytes)
        if self.memory_kind == DEVICE:
            return self.new_buffer(size, self.device.as_stream(stream))
        if stream is None or self.memory_kind == HOST:
            return self.new_buffer(size, None)
        return self.new_buffer(size, self.device.as_stream(stream))

    def stats(self) -> Stats:
        """The resource's numbers now."""
        native.lock(cython.address(self.mutex))
        tally = cython.declare(Tally, self.tally)
        native.unlock(cython.address(self.mutex))
        return Stats(**cython.cast(dict, tally))

    def trim(self) -> int:
        """Give idle memory back. Returns the bytes that were released."""
        return 0

    def size_of(self, size: Any) -> int:
        """Bytes, from an int or text. A percentage is of the device's, or of the process's, memory."""
        if type(size) is int and 0 <= size <= LARGEST:
            return size
        whole_bytes = 0
        if isinstance(size, str):
            whole_bytes = self.backend.total_bytes if self.memory_kind == DEVICE else memory_bytes()
        return min(parse_size(size, whole_bytes), LARGEST)

    def new_buffer(self, nbytes: int, stream: Stream | None) -> Buffer:
        buffer = cython.declare(Buffer, Buffer.__new__(Buffer))
        order = cython.declare(cython.pointer[StreamRef], cython.NULL)
        if stream is not None and stream.ref.handle:
            stream.refuse_capture()
        if _postponed:
            _release_postponed()
        if self.memory_kind == DEVICE:
            order = cython.address(stream.ref)
        block = cython.declare(Block, Block(0, nbytes, cython.NULL, False))
        if nbytes:
            status = self.take(cython.address(block), order)
            if status:
                self._retry(cython.address(block), order, status)
        buffer.resource = self
        buffer.block = block
        if order:
            buffer.stream = stream
            if not order.durable:
                buffer.block.untracked = True
                buffer.stream = stream.lasting()
        return buffer

    def _retry(self, block: cython.pointer, stream: cython.pointer, status: int) -> int:
        if status == NO_MEMORY and block.nbytes < LARGEST_BYTES:
            trim()
            if self.memory_kind == DEVICE:
                for empty_cache in foreign_caches:
                    empty_cache()
            status = self.take(block, stream)
        if status in (NO_MEMORY, AT_CAP):
            raise OutOfMemory(self._describe_shortage(block.nbytes, status == AT_CAP))
        return OK if status == OK else self.backend.check(status, "allocate")

    def _describe_shortage(self, nbytes: int, at_cap: bool) -> str:
        stats = self.stats()
        if at_cap:
            limit = f"its cap is {format_size(self._cap_bytes())}. Close some buffers or raise max_bytes"
        elif self.memory_kind == DEVICE:
            free, total = format_size(self.device.free_bytes), format_size(self.device.total_bytes)
            limit = f"the device has {free} free of {total}. Close some buffers"
        else:
            limit = f"the process may use {format_size(memory_bytes())}. Close some buffers"
        return (
            f"out of memory in {repr(self)[1:-1]}: {nbytes:,} bytes ({format_size(nbytes)}) wanted, "
            f"{format_size(stats.used_bytes)} used by {stats.live_buffers:,} buffers, "
            f"{format_size(stats.reserved_bytes)} reserved, largest gap {format_size(stats.largest_gap_bytes)}; "
            f"{limit}."
        )

    def _cap_bytes(self) -> int:
        return LARGEST if self.upstream is None else self.upstream._cap_bytes()


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class Buffer:
    """Bytes from a resource. `close`, the end of a `with` block or garbage collection gives them back.

    Views and unfinished transfers keep the memory until they are gone, even if the buffer is closed.
    """

    resource: Resource
    stream: Stream
    closed: bool
    block: Block
    _holds: int
    _other_streams: list[Stream]

    def __init__(self) -> None:
        raise TypeError("get a buffer from resource.allocate()")

    def __dealloc__(self) -> None:
        if native.Py_IsInitialized():
            self._release()

    def __repr__(self) -> str:
        return f"<{'closed ' if self.closed else ''}Buffer of {self.block.nbytes:,} bytes from {self.resource!r}>"

    def __enter__(self) -> Buffer:
        self.address()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    @cython.locals(view=BufferRequest, flags=cython.int)
    def __getbuffer__(self, view: Any, flags: int) -> None:
        if self.resource.memory_kind == DEVICE:
            raise BufferError("the CPU cannot read device memory; use mf.to_host()")
        PyBuffer_FillInfo(
            view, self, cython.cast(cython.p_void, self.expose()), self.block.nbytes, False, flags
        )
        self._holds += 1

    @cython.locals(view=BufferRequest)
    def __releasebuffer__(self, view: Any) -> None:
        self._let_go()

    @property
    def ptr(self) -> int:
        """The address; 0 for an empty buffer."""
        return self.expose()

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    @property
    def device(self) -> Device | None:
        """The resource's device; None for host memory."""
        return self.resource.device

    def view(self, dtype: Any = None, shape: Any = None) -> Any:
        """The same memory, with no copy.

        Device memory gives an `Array`. Pinned and host memory give a memoryview or, with a dtype or a
        shape, a NumPy array.
        """
        if dtype is None and shape is None and self.resource.memory_kind != DEVICE:
            return memoryview(self)
        return view_makers[0](self, dtype, shape)

    def record_stream(self, stream: Any) -> None:
        """Say that `stream` uses the memory too, so that it is reused only after that stream has passed."""
        self.expose()
        if self.resource.memory_kind == DEVICE:
            self.used_on(self.resource.device.as_stream(stream))

    def close(self) -> None:
        """Give the memory back. Queued work may go on using it. Closing twice is harmless."""
        self.closed = True
        if not self._holds:
            self._release()

    def address(self) -> int:
        if self.closed:
            raise ValueError("the buffer is closed")
        return self.block.address

    def expose(self) -> int:
        """The address, for code that is not ours. It may copy from pinned memory on any stream."""
        address = self.address()
        if self.resource.memory_kind == PINNED:
            self.block.untracked = True
        return address

    def used_on(self, stream: Stream) -> int:
        if not stream.ref.durable:
            self.block.untracked = True
        elif stream.ref.id != self.stream.ref.id:
            if self._other_streams is None:
                self._other_streams = []
            if stream not in self._other_streams:
                self._other_streams.append(stream)
        return 0

    def hand_to(self, stream: Stream) -> int:
        """Make `stream` the buffer's own. It must already be behind every use so far."""
        self.stream = stream.lasting()
        return self.used_on(stream)

    def lease(self) -> Lease:
        lease = cython.declare(Lease, Lease.__new__(Lease))
        lease.buffer = self
        self._holds += 1
        return lease

    def _let_go(self) -> int:
        self._holds -= 1
        if self.closed and not self._holds and native.Py_IsInitialized():
            self._release()
        return 0

    def _release(self) -> int:
        block = cython.declare(Block, self.block)
        if not block.address:
            return 0
        if self.stream is None:
            self.block.address = 0
            self.resource.give(cython.address(block), cython.NULL)
            return 0
        backend = self.resource.backend
        carrier = cython.declare(StreamRef, self.stream.ref)
        if self._other_streams is not None:
            carrier = backend.quiet
            for stream in (self.stream, *self._other_streams):
                if (
                    backend.gather(cython.address(carrier), cython.address(cython.cast(Stream, stream).ref))
                    == CAPTURING
                ):
                    return self._postpone()
        elif carrier.handle and backend.is_capturing(carrier.handle):
            return self._postpone()
        self.block.address = 0
        self.resource.give(cython.address(block), cython.address(carrier))
        return 0

    def _postpone(self) -> int:
        """Pass the block to a stand-in until a graph capture is over, as giving it back could break that."""
        heir = cython.declare(Buffer, Buffer.__new__(Buffer))
        heir.resource, heir.stream, heir._other_streams = self.resource, self.stream, self._other_streams
        heir.block = self.block
        self.block.address = 0
        _postponed.append(heir)
        return 0


def _release_postponed() -> int:
    waiting = _postponed[:]
    _postponed.clear()
    for buffer in waiting:
        buffer.close()
    return 0


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class Lease:
    """Keeps a buffer's memory while it lives, whether the buffer is closed or not."""

    buffer: Buffer

    def __dealloc__(self) -> None:
        if self.buffer is not None:
            self.buffer._let_go()
