"""What one job moves: any number of arrays, laid end to end as a single stream of bytes."""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.memferry.backends.base import HOST, OK, Region
from cython.cimports.memferry.system import native
from cython.cimports.memferry.transfer import segments
from cython.cimports.memferry.transfer.cargo import DOWN, UP, Direction, Span
from cython.cimports.memferry.transfer.extents import extents_of
from cython.cimports.memferry.transfer.open_file import (
    DIRECT_ALIGNMENT,
    SYNC_FILE_RANGE_WRITE,
    check_access,
    sync_file_range,
)
from cython.cimports.memferry.transfer.segments import Segment

from memferry.arrays.view import View
from memferry.backends.base import Backend
from memferry.backends.device import Device
from memferry.transfer.extents import Extents
from memferry.transfer.open_file import OpenFile

LONGEST_READ_GAP_BYTES = cython.declare(cython.size_t, 4096)
WRITEBACK_BYTES = cython.declare(cython.size_t, 4 << 20)


def _start_writeback(descriptor: int, low: int, high: int) -> None:
    """At every few MiB of the stream, put the disk to work on the file, ahead of the final flush."""
    if low // WRITEBACK_BYTES != high // WRITEBACK_BYTES:
        sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE)


def new_cargo(device: Device | None, direction: Direction, staged: bool, peer: Backend | None) -> "Cargo":
    """With no device, the near ends are host arrays and the far ends are in files."""
    cargo = cython.declare(Cargo, Cargo.__new__(Cargo))
    cargo.device, cargo.direction, cargo.staged = device, direction, staged
    cargo._backend, cargo._peer = None if device is None else device.started(), peer
    cargo.pairs = []
    return cargo


def _near_address(pair: tuple[View, View]) -> int:
    return pair[0].address


def _far_address(pair: tuple[View, View]) -> int:
    return pair[1].address


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Cargo:
    device: Device
    direction: Direction
    staged: bool  # the far ends are pageable, strided or byte-swapped, so lanes must move them
    in_place: bool  # lanes reach the near ends too, so the bytes need no ring and no copy by the device
    nbytes: int
    # The dense end on `device`, then the far end. With no far end, a framework's kernel fills the near one.
    pairs: list[tuple[View, View]]
    file_names: dict[int, str] | None  # by descriptor, if any far end is a file
    direct_file: Any  # an OpenFile, if one holds every far end and is used past the cache
    progress: Callable[[int], object] | None  # told of each further number of bytes that have moved
    _payload_bytes: int  # `nbytes` without the padding between arrays
    _reported_bytes: int
    _file_failure: int  # the first one: the descriptor in the upper half, the cause in the lower
    _backend: Backend
    _peer: Backend | None  # the far ends' device, if it is another one
    _targets: Extents | None
    _span_count: int
    _segment_count: int
    _next_span: int

    def __dealloc__(self) -> None:
        for index in range(self._segment_count):
            free(self._segments[index].axes)
        free(self._spans)

    def move_in_place(self) -> int:
        """Leave all the work to the lanes, unless the bytes need a stop on their way."""
        near = cython.declare(View)
        far = cython.declare(View)
        if self.direct_file is not None:
            return 0
        for near, far in self.pairs:
            if far is None or (self.direction == DOWN and far.swap_unit != near.swap_unit):
                return 0
        self.in_place = self.staged = True
        self.direction = DOWN if self.direction == DOWN else UP
        return 0

    def pack(self) -> int:
        """Give each pair its place in the stream. Neighbours on the device travel in one copy."""
        near = cython.declare(View)
        far = cython.declare(View)
        previous = cython.declare(View, None)
        file = cython.declare(OpenFile, None)
        region = cython.declare(Region, Region(HOST, 0, 0, 0))
        if len(self.pairs) > 1:
            in_file_order = self.device is None or self.direct_file is not None
            self.pairs.sort(key=_far_address if in_file_order else _near_address)
        count = len(self.pairs)
        self._spans = cython.cast(
            cython.pointer[Span], malloc(count * (cython.sizeof(Span) + cython.sizeof(Segment)))
        )
        if not self._spans:
            raise MemoryError
        self._segments = cython.cast(cython.pointer[Segment], self._spans + count)
        self._payload_bytes, self.nbytes = self.nbytes, 0
        for near, far in self.pairs:
            if far is None:
                continue
            if far.file is not None and far.file is not file:
                file = far.file
                self.file_names = self.file_names or {}
                self.file_names[file.descriptor] = file.name
            if self.direct_file is not None:
                self._mirror(near, far)
                continue
            span = self._spans + self._span_count
            if (
                self.staged
                and self.device is not None
                and not self.in_place
                and previous is not None
                and self._extends_last_span(previous, near, cython.address(region))
            ):
                span -= 1
            else:
                span[0] = Span(native.round_up(self.nbytes, 64), 0, near.address, far.address)
                self._span_count += 1
            offset = span.offset + (near.address - span.device)
            self.nbytes = offset + near.nbytes
            span.nbytes = self.nbytes - span.offset
            if self.staged:
                self._segment_count += 1
                segments.lay_out(self._segments + self._segment_count - 1, offset, far, near)
            previous = near
        return 0

    def _mirror(self, near: View, far: View) -> int:
        """Direct I/O takes whole blocks, so the stream repeats the file's neighbours and alignment."""
        segment = self._segments + self._segment_count - 1
        offset = self.nbytes
        if self._segment_count and cython.cast(uintptr_t, segment.host) + segment.nbytes == far.address:
            segment.nbytes += far.nbytes
        else:
            offset += (far.address - offset) % DIRECT_ALIGNMENT
            segment += 1
            self._segment_count += 1
            segments.lay_out(segment, offset, far, near)
            segment.direct = self.direct_file.direct_descriptor
        self._spans[self._span_count] = Span(offset, near.nbytes, near.address, far.address)
        self._span_count += 1
        self.nbytes = offset + near.nbytes
        return 0

    def _extends_last_span(self, previous: View, near: View, region: cython.pointer) -> bool:
        start = self._spans[self._span_count - 1].device
        gap_bytes = near.address - previous.high  # huge if they overlap
        if gap_bytes > (LONGEST_READ_GAP_BYTES if self.direction == DOWN else previous.slack_bytes):
            return False
        # Chunks are cut at multiples of 16, which must not split a word that is to be swapped.
        if (near.address - start) % min(near.itemsize & -near.itemsize, 16):
            return False
        if not region.start <= start < region.start + region.nbytes:
            region[0] = self._backend.locate(start)
        return near.high <= region.start + region.nbytes

    def _segment_at(self, offset: int) -> int:
        """The last segment that starts at or before `offset`."""
        low = cython.declare(cython.size_t, 0)
        high = cython.declare(cython.size_t, self._segment_count)
        while high - low > 1:
            middle = (low + high) // 2
            if self._segments[middle].offset <= offset:
                low = middle
            else:
                high = middle
        return low

    def move(self, start: int, nbytes: int, staged: cython.p_char, past_cache: bool) -> None:
        """The host's half: move a stretch of the stream between the far ends and `staged`.

        With no staging memory, it goes straight to or from the near ends.
        """
        end = start + nbytes
        segment = self._segments + self._segment_at(start)
        while segment < self._segments + self._segment_count and segment.offset < end:
            low, high = max(start, segment.offset), min(end, segment.offset + segment.nbytes)
            earlier_failure = native.load64(cython.address(self._file_failure))
            if low < high and not (segment.descriptor >= 0 and earlier_failure):
                at = staged + (low - start) if staged else segment.near + (low - segment.offset)
                failure = segments.move(
                    segment, low - segment.offset, high - low, at, self.direction == UP, past_cache
                )
                if failure:
                    record = cython.cast(uint64_t, segment.descriptor) << 32 | cython.cast(uint32_t, failure)
                    native.exchange64(cython.address(self._file_failure), 0, record)
                elif segment.descriptor >= 0 and segment.direct < 0 and self.direction == DOWN:
                    _start_writeback(segment.descriptor, low, high)
            segment += 1

    def report(self, moved_bytes: int) -> int:
        if self.progress is not None and moved_bytes:
            share = min(cython.cast(cython.double, moved_bytes) / self.nbytes, 1.0)
            done_bytes = cython.cast(cython.size_t, share * self._payload_bytes)
            further_bytes, self._reported_bytes = done_bytes - self._reported_bytes, done_bytes
            self.progress(further_bytes)
        return 0

    def check_files(self) -> int:
        """Raise if a lane could not read or write a file. The job runs to its end all the same."""
        record = native.load64(cython.address(self._file_failure))
        if self.file_names is None or not record:
            return 0
        return check_access(cython.cast(cython.int, record), self.file_names[record >> 32])

    def touch(self, offset: int) -> None:
        """Fault in the host page that will receive a byte of the stream."""
        segment = self._segments + self._segment_at(offset)
        if not segment.ndim and segment.descriptor < 0 and offset - segment.offset < segment.nbytes:
            native.touch(segment.host + (offset - segment.offset))

    def queue(self, start: int, nbytes: int, staged: cython.p_char, stream: int) -> int:
        """The device's half: queue the copies for the next stretch of the stream."""
        nears = cython.declare(uintptr_t[256])
        fars = cython.declare(uintptr_t[256])
        sizes = cython.declare(cython.size_t[256])
        count = cython.declare(cython.size_t, 0)
        status = cython.declare(cython.int, OK)
        end = start + nbytes
        while not status and self._next_span < self._span_count and self._spans[self._next_span].offset < end:
            span = self._spans + self._next_span
            low = max(start, span.offset)
            nears[count] = span.device + (low - span.offset)
            fars[count] = (
                cython.cast(uintptr_t, staged) + (low - start)
                if self.staged
                else span.other + (low - span.offset)
            )
            sizes[count] = min(end, span.offset + span.nbytes) - low
            count += 1
            if span.offset + span.nbytes > end:
                break
            self._next_span += 1
            if count == 256:
                status = self._copy(nears, fars, sizes, count, stream)
                count = 0
        return status or self._copy(nears, fars, sizes, count, stream)

    def _copy(
        self, nears: cython.pointer, fars: cython.pointer, sizes: cython.pointer, count: int, stream: int
    ) -> int:
        if self.direction == DOWN:
            return self._backend.copy_many(fars, nears, sizes, count, stream)
        if self._peer is None:
            return self._backend.copy_many(nears, fars, sizes, count, stream)
        for index in range(count):
            status = self._backend.copy_from_peer(nears[index], self._peer, fars[index], sizes[index], stream)
            if status:
                return status
        return OK

    def writes_to(self, view: View) -> bool:
        if self._targets is None:
            self._targets = extents_of([pair[self.direction == DOWN] for pair in self.pairs])
        return self._targets.overlap(view)
