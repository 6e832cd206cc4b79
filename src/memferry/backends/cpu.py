"""The CPU back end: device memory is ordinary memory, streams are threads.

It keeps a GPU's rules, so that the same pools and pipeline run on it and tests mean something: work is
asynchronous, memory can run out, and a copy must lie within one pinned or device region.
"""

import cython
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.memferry.backends import cpu_queue
from cython.cimports.memferry.backends.base import DEVICE, HOST, NO_MEMORY, NOT_READY, OK, PINNED, Region
from cython.cimports.memferry.backends.cpu_queue import enqueue, has_reached
from cython.cimports.memferry.backends.marks import Mark
from cython.cimports.memferry.backends.regions import add_region, find_region, remove_region
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import map_pages, unmap_pages

from memferry.backends.base import Backend
from memferry.backends.marks import MarkingBackend

BAD_ADDRESS = cython.declare(cython.int, 1)
BAD_STREAM = cython.declare(cython.int, 400)

regions = cython.declare(cython.p_void)
regions_mutex = cython.declare(native.pthread_mutex_t)


def _remember(region: Region) -> int:
    entry = cython.cast(cython.pointer[Region], malloc(cython.sizeof(Region)))
    if not entry:
        return NO_MEMORY
    entry[0] = region
    native.lock(cython.address(regions_mutex))
    added = add_region(cython.address(regions), entry)
    native.unlock(cython.address(regions_mutex))
    if not added:
        free(entry)
    return OK if added else NO_MEMORY


def _look_up(address: int, forget: bool) -> Region:
    region = cython.declare(Region, Region(HOST, address, 1, -1))
    native.lock(cython.address(regions_mutex))
    entry = find_region(cython.address(regions), address)
    if entry:
        region = entry[0]
        if forget:
            remove_region(cython.address(regions), entry)
            free(entry)
    native.unlock(cython.address(regions_mutex))
    return region


def _is_reachable(address: int, nbytes: int) -> bool:
    region = _look_up(address, False)
    return region.kind != HOST and address + nbytes <= region.start + region.nbytes


class CpuBackend(MarkingBackend):
    _held_bytes: int

    def __init__(self, ordinal: int, capacity_bytes: int, sibling: Backend | None) -> None:
        self.ordinal = ordinal
        self.model = "CPU"
        self.total_bytes = capacity_bytes
        self.host_visible = True
        self._default = cpu_queue.open_queue(ordinal)
        self.check(OK if self._default else NO_MEMORY, "create a stream")
        self.enlist(sibling)

    def set_capacity(self, nbytes: int) -> None:
        self.total_bytes = nbytes

    def measure_free(self, nbytes: cython.pointer) -> int:
        nbytes[0] = self.total_bytes - min(native.load64(cython.address(self._held_bytes)), self.total_bytes)
        return OK

    def explain(self, status: int) -> str:
        if status == BAD_STREAM:
            return "the stream is not one of this device's"
        return "an address is not within one pinned or device allocation"

    def _queue(self, stream: int) -> cython.pointer:
        return cython.cast(cython.pointer[cpu_queue.Queue], stream) if stream else self._default

    def allocate(self, nbytes: int, address: cython.pointer) -> int:
        if native.add64(cython.address(self._held_bytes), nbytes) <= self.total_bytes:
            address[0] = map_pages(nbytes)
            if address[0] and _remember(Region(DEVICE, address[0], nbytes, self.ordinal)) == OK:
                return OK
            if address[0]:
                unmap_pages(address[0], nbytes)
        native.add64(cython.address(self._held_bytes), -nbytes)
        return NO_MEMORY

    def free(self, address: int, nbytes: int) -> int:
        return self.free_async(address, nbytes, self.quiet.handle)

    def allocate_managed(self, nbytes: int, address: cython.pointer) -> int:
        return self.allocate(nbytes, address)

    def prefetch(self, address: int, nbytes: int, to_host: bool, stream: int) -> int:
        return OK if _is_reachable(address, nbytes) else BAD_ADDRESS

    def allocate_async(self, pool: int, nbytes: int, stream: int, address: cython.pointer) -> int:
        return self.allocate(nbytes, address)

    def free_async(self, address: int, nbytes: int, stream: int) -> int:
        _look_up(address, True)
        # A driver's pool also lets a request count on memory whose free is still queued.
        native.add64(cython.address(self._held_bytes), -nbytes)
        return enqueue(self._queue(stream), cpu_queue.UNMAP, address, 0, nbytes)

    def pin(self, address: int, nbytes: int) -> int:
        return _remember(Region(PINNED, address, nbytes, self.ordinal))

    def unpin(self, address: int) -> int:
        return OK if _look_up(address, True).kind == PINNED else BAD_ADDRESS

    def locate(self, address: int) -> Region:
        return _look_up(address, False)

    def create_stream(self, stream: cython.pointer) -> int:
        stream[0] = cython.cast(uintptr_t, cpu_queue.open_queue(self.ordinal))
        return OK if stream[0] else NO_MEMORY

    def destroy_stream(self, stream: int) -> int:
        native.store32(cython.address(self._queue(stream).in_use), False)
        return OK

    def identify_stream(self, stream: int, id: cython.pointer) -> int:
        if stream and not cpu_queue.is_queue(stream, self.ordinal):
            return BAD_STREAM
        id[0] = self._queue(stream).id
        return OK

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        if not (_is_reachable(dst, nbytes) and _is_reachable(src, nbytes)):
            return BAD_ADDRESS
        return enqueue(self._queue(stream), cpu_queue.COPY, dst, src, nbytes)

    def put(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        snapshot = malloc(nbytes)
        if not snapshot:
            return NO_MEMORY
        memcpy(snapshot, cython.cast(cython.p_void, src), nbytes)
        status = enqueue(self._queue(stream), cpu_queue.PUT, dst, cython.cast(uintptr_t, snapshot), nbytes)
        if status:
            free(snapshot)
        return status

    def zero(self, address: int, nbytes: int, stream: int) -> int:
        return enqueue(self._queue(stream), cpu_queue.ZERO, address, 0, nbytes)

    def mark(self, stream: int) -> Mark:
        queue = self._queue(stream)
        return Mark(cython.cast(uintptr_t, queue), native.load64(cython.address(queue.submitted)))

    def query_mark(self, mark: Mark) -> int:
        return OK if has_reached(self._queue(mark.stream), mark.ticket) else NOT_READY

    def wait_mark(self, stream: int, mark: Mark) -> int:
        earlier = cython.cast(uintptr_t, self._queue(mark.stream))
        return enqueue(self._queue(stream), cpu_queue.WAIT_QUEUE, earlier, mark.ticket, 0)

    def record(self, event: int, stream: int) -> int:
        if self._queue(stream).ordinal != self.ordinal:
            return BAD_STREAM
        return MarkingBackend.record(self, event, stream)

    def wait_device(self, stream: int, device: Backend) -> int:
        status = cython.declare(cython.int, OK)
        queue = cpu_queue.first_queue()
        while queue and not status:
            if native.load32(cython.address(queue.ordinal)) == device.ordinal:
                status = self.wait_mark(stream, self.mark(cython.cast(uintptr_t, queue)))
            queue = queue.next
        return status

    def write_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        return enqueue(self._queue(stream), cpu_queue.WRITE_FLAG, cython.cast(uintptr_t, flag), value, 0)

    def wait_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        return enqueue(self._queue(stream), cpu_queue.WAIT_FLAG, cython.cast(uintptr_t, flag), value, 0)


def _lock_regions() -> None:
    native.lock(cython.address(regions_mutex))


def _unlock_regions() -> None:
    native.unlock(cython.address(regions_mutex))


# Python's own fork hooks can pass the GIL to a thread that then waits for this mutex.
native.pthread_atfork(_lock_regions, _unlock_regions, _unlock_regions)
