"""The back end interface, and the stream ordering that is built on it.

A back end drives one device. Its methods run without the GIL, return a status and, but for `synchronize`,
`free` and `unpin`, do not wait for the device. Addresses, streams and events are integers of its own
choosing; stream 0 is the default stream.
"""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.memferry.backends.base import (
    CAPTURING,
    EXITING,
    FORKED,
    HOST,
    NO_MEMORY,
    NO_THREAD,
    NOT_READY,
    OK,
    UNSUPPORTED,
    Region,
    StreamRef,
)

from memferry.errors import DeviceError, OutOfMemory

_REASONS = {
    CAPTURING: "the stream is capturing a CUDA graph; do this before or after the capture",
    FORKED: "this process was forked after the device had started; use the 'spawn' start method",
    EXITING: "the interpreter is shutting down",
    UNSUPPORTED: "the back end cannot do that",
    NO_THREAD: "no thread could be started",
}


class Backend:
    ordinal: int
    model: str
    total_bytes: int
    largest_bytes: int  # of one allocation, or 0 if only the memory's size limits it
    most_allocations: int  # or 0 if the driver does not count them
    host_visible: bool  # the CPU may read and write device memory
    reads_pageable: bool  # the device can read pageable memory itself, so `put` might do it late
    integrated: bool  # a GPU whose memory is taken from the CPU's
    opaque: bool  # its addresses mean nothing to other libraries or devices
    maps_staging: bool  # staging rings come from `map_staging` rather than through `pin`
    quiet: StreamRef  # never waits for another stream
    gathering: StreamRef  # waits for the several streams that used one block
    fencing: StreamRef  # waits for every stream; see `fence`

    def allocate(self, nbytes: int, address: cython.pointer) -> int:
        """Device memory, usable on any stream."""
        return UNSUPPORTED

    def free(self, address: int, nbytes: int) -> int:
        """Return what `allocate` gave. This is no fence: the caller has seen the memory's users finish."""
        return UNSUPPORTED

    def allocate_managed(self, nbytes: int, address: cython.pointer) -> int:
        """Memory that migrates between the host and the device. It is returned with `free`."""
        return UNSUPPORTED

    def prefetch(self, address: int, nbytes: int, to_host: bool, stream: int) -> int:
        """Queue the migration of managed memory."""
        return UNSUPPORTED

    def measure_free(self, nbytes: cython.pointer) -> int:
        """The device memory that nobody holds."""
        return UNSUPPORTED

    def allocate_async(self, pool: int, nbytes: int, stream: int, address: cython.pointer) -> int:
        """Device memory from one of the driver's pools, usable by later work on `stream`."""
        return UNSUPPORTED

    def free_async(self, address: int, nbytes: int, stream: int) -> int:
        """Return what `allocate_async` gave, once `stream` gets here."""
        return UNSUPPORTED

    def set_release_threshold(self, pool: int, nbytes: int) -> int:
        """Let a driver pool hold on to so much memory."""
        return OK

    def pin(self, address: int, nbytes: int) -> int:
        """Make touched host pages reachable by the copy engines of every device of this kind.

        A back end that cannot may leave them pageable, which `locate` then shows, if it has `map_staging`.
        """
        return UNSUPPORTED

    def unpin(self, address: int) -> int:
        """Undo `pin`."""
        return UNSUPPORTED

    def map_staging(self, nbytes: int, address: cython.pointer) -> int:
        """Pinned memory of the driver's own, returned with `free`.

        The CPU must keep 256 bytes away from what a queued copy writes there.
        """
        return UNSUPPORTED

    def locate(self, address: int) -> Region:
        """What kind of memory holds `address`. Memory that the back end does not know is HOST."""
        return Region(HOST, address, 0, -1)

    def create_stream(self, stream: cython.pointer) -> int:
        """A stream that does not synchronise with the default one."""
        return UNSUPPORTED

    def destroy_stream(self, stream: int) -> int:
        """Work that the stream holds still runs."""
        return UNSUPPORTED

    def identify_stream(self, stream: int, id: cython.pointer) -> int:
        """A number that no other stream of the process has had."""
        return UNSUPPORTED

    def query_stream(self, stream: int) -> int:
        """OK if the stream is idle, else NOT_READY."""
        return UNSUPPORTED

    def synchronize(self, stream: int) -> int:
        """Block until the stream is idle."""
        return UNSUPPORTED

    def is_capturing(self, stream: int) -> bool:
        """Whether touching the stream would add to, or break, a graph capture."""
        return False

    def poll(self) -> None:
        """A thread that watches flags offers its time, for a back end that raises them from the host."""

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        """Queue a copy. Each end lies within one pinned or device region."""
        return UNSUPPORTED

    def copy_many(
        self, dsts: cython.pointer, srcs: cython.pointer, sizes: cython.pointer, count: int, stream: int
    ) -> int:
        """Queue copies that may run in any order."""
        for index in range(count):
            status = self.copy(dsts[index], srcs[index], sizes[index], stream)
            if status:
                return status
        return OK

    def copy_from_peer(self, dst: int, peer: "Backend", src: int, nbytes: int, stream: int) -> int:
        """Queue a copy from the memory of another device of this kind."""
        return self.copy(dst, src, nbytes, stream)

    def put(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        """Queue an upload of up to PUT_BYTES of pageable memory, which is read before this returns."""
        return UNSUPPORTED

    def zero(self, address: int, nbytes: int, stream: int) -> int:
        """Queue the clearing of device memory."""
        return UNSUPPORTED

    def create_event(self, event: cython.pointer) -> int:
        """An event of this device. Until it is recorded, it counts as complete."""
        return UNSUPPORTED

    def destroy_event(self, event: int) -> int:
        """Waits that are already queued for the event stay in force."""
        return UNSUPPORTED

    def record(self, event: int, stream: int) -> int:
        """Make `event` stand for what `stream` holds now."""
        return UNSUPPORTED

    def query_event(self, event: int) -> int:
        """OK if the event is complete, else NOT_READY."""
        return UNSUPPORTED

    def wait_event(self, stream: int, event: int) -> int:
        """Hold later work on `stream` until an event of any device of this kind is complete."""
        return UNSUPPORTED

    def wait_device(self, stream: int, device: "Backend") -> int:
        """Hold later work on `stream` behind everything queued on `device`. This breaks graph captures."""
        return UNSUPPORTED

    def write_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        """Queue a store to pinned memory. A thread that sees it also sees the copies before it."""
        return UNSUPPORTED

    def wait_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        """Hold later work on `stream` until a flag in pinned memory is at least `value`."""
        return UNSUPPORTED

    def call_safely(self, action: Callable[[], Any]) -> Any:
        """Run Python code whose calls to the driver must break nobody's graph capture."""
        return action()

    def open_pool(self, private: bool, release_threshold: int | None) -> int:
        """The device's default driver pool, or a new one."""
        return 0

    def trim_pool(self, pool: int) -> None:
        """Make a driver pool give up its idle memory."""

    def close_pool(self, pool: int) -> None:
        """Destroy a private driver pool."""

    def explain(self, status: int) -> str:
        """The meaning of one of the back end's own error codes."""
        raise NotImplementedError

    def enlist(self, sibling: "Backend | None") -> int:
        """Finish starting. `sibling` is a started device of the same kind; back ends are never dropped."""
        self.quiet = self._own_stream()
        self.gathering = self._own_stream()
        self.fencing = self._own_stream()
        if sibling is None:
            self._sibling = cython.cast(cython.p_void, self)
        else:
            self._sibling = sibling._sibling
            sibling._sibling = cython.cast(cython.p_void, self)
        return 0

    def _own_stream(self) -> StreamRef:
        stream = cython.declare(StreamRef, StreamRef(0, 0, True, cython.NULL))
        self.check(self.create_stream(cython.address(stream.handle)), "create a stream")
        self.check(self.identify_stream(stream.handle, cython.address(stream.id)), "create a stream")
        return stream

    def order(self, later: int, source: "Backend", earlier: int) -> int:
        """Hold later work on our stream `later` behind what the stream `earlier` of `source` holds now."""
        event = cython.declare(uintptr_t, 0)
        status = source.create_event(cython.address(event))
        if status:
            return status
        status = source.record(event, earlier) or self.wait_event(later, event)
        source.destroy_event(event)
        return status

    def fence(self) -> int:
        """Put the `fencing` stream behind every stream of every started device of this kind."""
        status = self.wait_device(self.fencing.handle, self)
        other = self._sibling
        while not status and other != cython.cast(cython.p_void, self):
            status = self.wait_device(self.fencing.handle, cython.cast(Backend, other))
            other = cython.cast(Backend, other)._sibling
        return status

    def gather(self, carrier: cython.pointer, stream: cython.pointer) -> int:
        """Change `carrier`, which starts as `quiet`, to a stream that is also behind `stream`.

        A user's stream is never made to wait for another.
        """
        if self.is_capturing(stream.handle):
            return CAPTURING
        if stream.id == carrier.id:
            return OK
        status = self.query_stream(stream.handle)
        if status != NOT_READY:
            return status
        if carrier.id == self.quiet.id:
            carrier[0] = stream[0]
            return OK
        status = self.order(self.gathering.handle, self, carrier.handle)
        carrier[0] = self.gathering
        return status or self.order(self.gathering.handle, self, stream.handle)

    def check(self, status: int, action: str) -> int:
        """Raise unless `status` is OK."""
        if status == NO_MEMORY:
            raise OutOfMemory(f"cannot {action} on {self.model}: out of memory")
        if status:
            reason = _REASONS.get(status) or self.explain(status)
            raise DeviceError(f"cannot {action} on {self.model}: {reason}")
        return 0
