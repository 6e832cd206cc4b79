"""The `Backend` interface over a Vulkan device, and the few further calls that `mf.vulkan` needs."""

from collections.abc import Callable

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import free
from cython.cimports.memferry.backends.base import (
    EXITING,
    FORKED,
    NO_MEMORY,
    NO_THREAD,
    NOT_READY,
    OK,
    PINNED,
    Region,
)
from cython.cimports.memferry.backends.marks import Mark
from cython.cimports.memferry.backends.vulkan import queues
from cython.cimports.memferry.backends.vulkan.allocations import FOR_DEVICE, FOR_READ_BACK, FOR_UPLOAD
from cython.cimports.memferry.backends.vulkan.backend import Py_AtExit
from cython.cimports.memferry.backends.vulkan.driver import BAD_ADDRESS, BAD_STREAM, RELEASED, Word, is_forked
from cython.cimports.memferry.backends.vulkan.queues import Action, new_operation
from cython.cimports.memferry.backends.vulkan.scheduler import Timeline
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import PATIENCE_NS, back_off, now_ns

from memferry.backends.base import Backend
from memferry.backends.marks import MarkingBackend
from memferry.backends.vulkan.allocations import Allocations
from memferry.backends.vulkan.context import Context
from memferry.backends.vulkan.driver import Driver, explain
from memferry.backends.vulkan.forms import types_for_buffers
from memferry.backends.vulkan.memory_types import Use, choose_type
from memferry.backends.vulkan.queues import SCRATCH_BYTES, Queue
from memferry.backends.vulkan.scheduler import Scheduler
from memferry.errors import DeviceError

NVIDIA = 0x10DE

first_started = cython.declare(cython.p_void)


def _shut_down_all() -> None:
    backend = first_started
    while backend and not is_forked():
        cython.cast(VulkanBackend, backend)._shut_down()
        backend = cython.cast(VulkanBackend, backend)._sibling
        if backend == first_started:
            break


class VulkanBackend(MarkingBackend):
    context: Context
    chosen_types: dict[Use, int]
    allocations: Allocations
    _default: cython.pointer
    _scratch: int

    def __init__(self, open_context: Callable[[], Context], ordinal: int, sibling: Backend | None) -> None:
        global first_started
        self.ordinal, self.model = ordinal, f"vulkan:{ordinal}"
        self.check(FORKED if is_forked() else OK, "start")
        self.context = context = open_context()
        adapter, allowed = context.adapter, types_for_buffers(context)
        self.model, self._owns_device = adapter.model, not context.is_adopted
        self.opaque, self.most_allocations = True, adapter.limits["maxMemoryAllocationCount"]
        self.integrated = adapter.kind in ("integrated", "software")
        # Imported rings let `_shut_down` finish, but AMD's kernel driver walks them at each submission.
        self.maps_staging = adapter.vendor != NVIDIA
        self.chosen_types = {}
        for use in Use:
            if (index := choose_type(adapter.memory_types, use, allowed)) is None:
                raise DeviceError(f"{self.model} has no type of memory for {use} buffers")
            self.chosen_types[use] = index
        self._driver = Driver(context, adapter.memory_types[self.chosen_types[Use.DEVICE]].heap)
        self.allocations = Allocations(self._driver, context, self.chosen_types, ordinal)
        self.total_bytes, self.largest_bytes = self.allocations.heap_bytes, self.allocations.largest_bytes
        self.check(
            self.allocations.create(FOR_UPLOAD, 2 * SCRATCH_BYTES, cython.address(self._scratch)), "start"
        )
        compute = Queue(self._driver, self.allocations, context, context.compute, self._scratch)
        transfer = Queue(
            self._driver, self.allocations, context, context.transfer, self._scratch + SCRATCH_BYTES
        )
        self._scheduler = Scheduler(self._driver, self.allocations, compute, transfer)
        self.check(self._scheduler.open_timeline(cython.address(self._default)), "start")
        self.check(OK if self._scheduler.start() else NO_THREAD, "start")
        self.enlist(sibling)
        native.keep_object(cython.cast(cython.p_void, self))
        if not first_started:
            first_started = cython.cast(cython.p_void, self)
            Py_AtExit(_shut_down_all)

    def _shut_down(self) -> None:
        """A driver that is called while the process exits may crash, and NVIDIA's if a VkDevice is left."""
        # Lanes may be in the rings to the very end, so memory that the driver has mapped must stay.
        if self._scheduler.halt(EXITING) and self._owns_device and not self._has_mapped_rings:
            self._scheduler.close()
            self.allocations.destroy_all()
            self._driver.call.vkDestroyDevice(self._driver.device, 0)

    def explain(self, status: int) -> str:
        return explain(status)

    def allocate(self, nbytes: int, address: cython.pointer) -> int:
        """As with a driver's pool, a request can count on memory whose free is still queued."""
        while True:
            frees_done = native.load64(cython.address(self._scheduler.frees_done))
            status = self.allocations.create(FOR_DEVICE, nbytes, address)
            if (
                status != NO_MEMORY
                or nbytes > self.largest_bytes
                or not self._scheduler.await_free(frees_done)
            ):
                return status

    def free(self, address: int, nbytes: int) -> int:
        self.allocations.destroy(address)
        return OK

    def measure_free(self, nbytes: cython.pointer) -> int:
        status = self._driver.health()
        if not status:
            nbytes[0] = self.allocations.free_bytes()
        return status

    def allocate_async(self, pool: int, nbytes: int, stream: int, address: cython.pointer) -> int:
        address[0] = self._scheduler.take_back(self._timeline(stream), nbytes)
        return OK if address[0] else self.allocate(nbytes, address)

    def free_async(self, address: int, nbytes: int, stream: int) -> int:
        # A queued free holds up all streams while the driver is at it.
        if self.query_stream(stream) != NOT_READY:
            return self.free(address, nbytes)
        return self._queue_simple(stream, queues.FREE, address, self.allocations.locate(address).nbytes)

    def pin(self, address: int, nbytes: int) -> int:
        status = self._driver.health()
        if not status and native.load32(cython.address(self.allocations.imports)):
            self.allocations.import_pages(address, nbytes)  # pages that are refused get staged instead
        return status

    def unpin(self, address: int) -> int:
        return self.free(address, 0)

    def map_staging(self, nbytes: int, address: cython.pointer) -> int:
        self._has_mapped_rings = True
        return self.allocations.create(FOR_READ_BACK, nbytes, address)

    def locate(self, address: int) -> Region:
        return self.allocations.locate(address)

    def _timeline(self, stream: int) -> cython.pointer:
        return cython.cast(cython.pointer[Timeline], stream) if stream else self._default

    def create_stream(self, stream: cython.pointer) -> int:
        return self._scheduler.open_timeline(cython.cast(cython.pointer[cython.pointer[Timeline]], stream))

    def destroy_stream(self, stream: int) -> int:
        native.store32(cython.address(self._timeline(stream).in_use), False)
        return OK

    def identify_stream(self, stream: int, id: cython.pointer) -> int:
        timeline = self._scheduler.first_timeline()
        while timeline and timeline != self._timeline(stream):
            timeline = timeline.next
        if not timeline or not native.load32(cython.address(timeline.in_use)):
            return BAD_STREAM
        id[0] = timeline.id
        return OK

    def _await_signal(self, timeline: cython.pointer, ticket: int) -> int:
        """This gives up with NOT_READY when it is time to look for Ctrl-C."""
        started_ns = now_ns()
        while True:
            status = self._scheduler.query(cython.address(timeline.signalled), ticket)
            if status != NOT_READY or now_ns() - started_ns >= PATIENCE_NS:
                return status
            back_off(started_ns)

    def gather(self, carrier: cython.pointer, stream: cython.pointer) -> int:
        """A failed device runs nothing more, so pools need not keep its memory."""
        return OK if self._driver.health() else Backend.gather(self, carrier, stream)

    def poll(self) -> None:
        self._scheduler.poll()

    def _queue_simple(self, stream: int, action: Action, target: int, value: int) -> int:
        operation = new_operation(action, 0, cython.NULL, 0)
        if operation:
            operation.target, operation.value = target, value
        return self._scheduler.enqueue(self._timeline(stream), operation, cython.NULL)

    def _aim(self, operation: cython.pointer, index: int, dst: int, src: int, nbytes: int) -> int:
        """Fill in a piece of an operation, which may be NULL. Only a copy has a source."""
        if not operation:
            return NO_MEMORY
        piece = operation.pieces + index
        piece.dst, piece.nbytes = self.allocations.find(dst, nbytes), nbytes
        if not piece.dst:
            return BAD_ADDRESS
        piece.dst_offset = dst - piece.dst.region.start
        operation.nbytes += nbytes
        operation.crosses_link |= operation.action == queues.PUT or piece.dst.region.kind == PINNED
        if operation.action == queues.COPY:
            piece.src = self.allocations.find(src, nbytes)
            if not piece.src:
                return BAD_ADDRESS
            piece.src_offset = src - piece.src.region.start
            operation.crosses_link |= piece.src.region.kind == PINNED
        return OK

    def _queue_aimed(self, stream: int, operation: cython.pointer, status: int) -> int:
        """`status` is that of `_aim`."""
        if status or not operation.nbytes:
            free(operation)
            return self._driver.health() or status
        return self._scheduler.enqueue(self._timeline(stream), operation, cython.NULL)

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        return self.copy_many(cython.address(dst), cython.address(src), cython.address(nbytes), 1, stream)

    def copy_many(
        self, dsts: cython.pointer, srcs: cython.pointer, sizes: cython.pointer, count: int, stream: int
    ) -> int:
        operation = new_operation(queues.COPY, count, cython.NULL, 0)
        status = cython.declare(cython.int, OK if operation else NO_MEMORY)
        for index in range(count):
            status = status or self._aim(operation, index, dsts[index], srcs[index], sizes[index])
        return self._queue_aimed(stream, operation, status)

    def put(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        operation = new_operation(queues.PUT, 1, cython.cast(cython.p_char, src), nbytes)
        return self._queue_aimed(stream, operation, self._aim(operation, 0, dst, 0, nbytes))

    def zero(self, address: int, nbytes: int, stream: int) -> int:
        # A block starts on a word. The device fills whole words only, so the last bytes are uploaded.
        zeros = cython.declare(uint32_t, 0)
        tail_bytes = nbytes % 4
        if address % 4:
            return BAD_ADDRESS
        operation = new_operation(queues.ZERO, 1, cython.NULL, 0)
        status = self._queue_aimed(
            stream, operation, self._aim(operation, 0, address, 0, nbytes - tail_bytes)
        )
        if status or not tail_bytes:
            return status
        return self.put(
            address + nbytes - tail_bytes, cython.cast(uintptr_t, cython.address(zeros)), tail_bytes, stream
        )

    def mark(self, stream: int) -> Mark:
        timeline = self._timeline(stream)
        return Mark(cython.cast(uintptr_t, timeline), native.load64(cython.address(timeline.queued)))

    def query_mark(self, mark: Mark) -> int:
        return self._scheduler.query(cython.address(self._timeline(mark.stream).completed), mark.ticket)

    def wait_mark(self, stream: int, mark: Mark) -> int:
        earlier = self._timeline(mark.stream)
        completed = cython.address(earlier.completed)
        if earlier == self._timeline(stream) or native.load64(completed) >= mark.ticket:
            return self._driver.health()
        return self._queue_simple(stream, queues.WAIT_COUNTER, cython.cast(Word, completed), mark.ticket)

    def record(self, event: int, stream: int) -> int:
        return MarkingBackend.record(self, event, stream) or self._driver.health()

    def wait_device(self, stream: int, device: Backend) -> int:
        status = cython.declare(cython.int, OK)
        timeline = cython.cast(VulkanBackend, device)._scheduler.first_timeline()
        while timeline and not status:
            status = self.wait_mark(stream, self.mark(cython.cast(uintptr_t, timeline)))
            timeline = timeline.next
        return status

    def write_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        return self._queue_simple(stream, queues.WRITE_FLAG, cython.cast(Word, flag), value)

    def wait_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        return self._queue_simple(stream, queues.WAIT_FLAG, cython.cast(Word, flag), value)

    def check_health(self, action: str) -> None:
        """Raise unless the driver may be called."""
        self.check(self._driver.health(), action)

    def reaches(self, address: int) -> bool:
        """Whether the device can copy from and to that memory."""
        return self.allocations.find(address, 1) != cython.NULL

    def buffer_at(self, address: int, nbytes: int) -> tuple[int, int]:
        """The VkBuffer that holds a block, and the block's offset there."""
        allocation = self.allocations.find(address, nbytes)
        self.check(self._driver.health() or (OK if allocation else BAD_ADDRESS), "find an array's buffer")
        return allocation.buffer, address - allocation.region.start

    def launch(
        self, stream: int, pipeline: int, layout: int, descriptors: int, groups: tuple[int, ...], push: bytes
    ) -> None:
        """Queue a compute shader."""
        launch = cython.declare(queues.Launch)
        launch.pipeline, launch.layout, launch.descriptors, launch.groups = (
            pipeline,
            layout,
            descriptors,
            groups,
        )
        timeline = self._timeline(stream)
        operation = new_operation(queues.DISPATCH, 0, push, len(push))
        if operation:
            operation.launch = launch
        with cython.nogil:
            status = self._scheduler.enqueue(timeline, operation, cython.NULL)
        self.check(status, "dispatch")

    def signal(self, stream: int) -> tuple[int, int]:
        """A semaphore, and its value behind what `stream` holds. This blocks until that is submitted.

        A wait for a signal that came later could stand ahead of it in the same queue.
        """
        timeline, ticket = self._timeline(stream), cython.cast(uint64_t, 0)
        operation = new_operation(queues.SIGNAL, 0, cython.NULL, 0)
        status = self._scheduler.enqueue(timeline, operation, cython.address(ticket)) or NOT_READY
        while status == NOT_READY:
            PyErr_CheckSignals()
            with cython.nogil:
                status = self._await_signal(timeline, ticket)
        self.check(status, "signal a semaphore")
        return timeline.semaphore, ticket

    def wait_semaphore(self, stream: int, semaphore: int, value: int) -> None:
        """Hold later work on `stream` until a timeline semaphore is at least `value`."""
        self.check(
            self._queue_simple(stream, queues.WAIT_SEMAPHORE, semaphore, value), "wait for a semaphore"
        )

    def lend_queues(self, lent: bool) -> None:
        """While they are `lent`, only the calling thread submits. The caller lends to one at a time."""
        self._scheduler.lend_queues(lent)

    def release(self) -> None:
        """Destroy our objects on an idle device, and take no more work."""
        if self.allocations.count > 1:
            raise DeviceError(
                f"cannot release {self.model}: drop its arrays, buffers and pinned memory first"
            )
        self.allocations.destroy(self._scratch)
        self._scheduler.halt(RELEASED)
        self._scheduler.close()
