"""Any number of independent streams, on a device's two hardware queues.

A hardware queue runs in order, so work that waited there would hold up every other stream. All waits are
therefore kept on the host, and a queue gets only what can run. Flags are raised by the host as well, once
a stream's semaphore shows that the work before them is done: only then does Vulkan promise that the CPU
sees the bytes. Whichever thread queues or polls does this work, and one of our own when nobody does.

A timeline is reused but never freed, and its counters only grow, so a ticket stays valid for ever.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.backends.base import NO_MEMORY, NOT_READY, OK
from cython.cimports.memferry.backends.vulkan.driver import LOST, Word, status_of
from cython.cimports.memferry.backends.vulkan.queues import (
    DISPATCH,
    FREE,
    NOTHING,
    SIGNAL,
    WAIT_COUNTER,
    WAIT_FLAG,
    WAIT_SEMAPHORE,
    WRITE_FLAG,
)
from cython.cimports.memferry.backends.vulkan.scheduler import Timeline
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import back_off, doze, now_ns, release_gil, restore_gil, spawn

from memferry.backends.vulkan.allocations import Allocations
from memferry.backends.vulkan.driver import Driver
from memferry.backends.vulkan.queues import Queue

# A stream keeps only so much on a queue, which bounds what another stream's small copy waits behind.
FLYING_BYTES = cython.declare(cython.size_t, 32 << 20)
FLYING_COUNT = cython.declare(cython.size_t, 16)
# Up to here, a copy follows its stream's work on either queue rather than wait on the host to change.
FOLLOWING_BYTES = cython.declare(cython.size_t, 256 << 10)
LINGER_NS = cython.declare(int64_t, 5_000_000)  # spares each call in a loop the cost of waking the thread
DRAIN_NS = cython.declare(int64_t, 5_000_000_000)
FREE_PATIENCE_NS = cython.declare(int64_t, 2_000_000_000)  # the stream may be waiting for the caller

last_id = cython.declare(uint64_t, 0)


def _serve_forever(scheduler: cython.p_void) -> cython.p_void:
    cython.cast(Scheduler, scheduler)._serve()
    return cython.NULL


class Scheduler:
    # These five are also read without the mutex, and so are written atomically.
    timelines: cython.pointer  # a list that only ever grows at the front
    frees_done: int
    _frees_queued: int
    _unfinished: int
    _steps: int  # rises whenever something moves
    _is_stuck: bool  # work was still in flight when it was given up
    _borrower: int  # the thread that has the queues to itself, if any
    _contenders: int
    _mutex: native.pthread_mutex_t
    _arrival: native.pthread_cond_t

    def __init__(self, driver: Driver, allocations: Allocations, compute: Queue, transfer: Queue) -> None:
        self._driver, self._allocations = driver, allocations
        self._compute, self._transfer = compute, transfer

    def start(self) -> bool:
        native.keep_object(cython.cast(cython.p_void, self))
        return spawn(_serve_forever, cython.cast(cython.p_void, self), "memferry-vulkan")

    def close(self) -> None:
        """Destroy the Vulkan objects, once halted."""
        timeline = self.timelines
        while timeline:
            self._driver.call.vkDestroySemaphore(self._driver.device, timeline.semaphore, 0)
            timeline = timeline.next
        self._compute.close()
        self._transfer.close()

    def _lock(self) -> None:
        """The mutex is held for microseconds, less than it takes to sleep. Pollers give way meanwhile."""
        if not native.lock_is_taken(cython.address(self._mutex)):
            return
        native.add32(cython.address(self._contenders), 1)
        started_ns = now_ns()
        while native.lock_is_taken(cython.address(self._mutex)):
            back_off(started_ns)
        native.add32(cython.address(self._contenders), -1)

    def _unlock(self) -> None:
        native.unlock(cython.address(self._mutex))

    def first_timeline(self) -> cython.pointer:
        """For those who do not hold the mutex."""
        head = native.load64(cython.cast(cython.pointer[uint64_t], cython.address(self.timelines)))
        return cython.cast(cython.pointer[Timeline], head)

    def _is_idle(self) -> bool:
        return not native.load64(cython.address(self._unfinished))

    def open_timeline(self, result: cython.pointer) -> int:
        """A new timeline, or a closed and idle one under a new id."""
        status = self._driver.health()
        if status:
            return status
        self._lock()
        timeline = self.timelines
        while timeline and (
            native.load32(cython.address(timeline.in_use)) != 0 or timeline.first != cython.NULL
        ):
            timeline = timeline.next
        if not timeline:
            timeline = cython.cast(cython.pointer[Timeline], calloc(1, cython.sizeof(Timeline)))
            if timeline:
                timeline.next = self.timelines
                native.store64(
                    cython.cast(cython.pointer[uint64_t], cython.address(self.timelines)),
                    cython.cast(uint64_t, timeline),
                )
        if timeline:
            timeline.id = native.add64(cython.address(last_id), 1)
            native.store32(cython.address(timeline.in_use), True)
        self._unlock()
        result[0] = timeline
        return OK if timeline else NO_MEMORY

    def enqueue(self, timeline: cython.pointer, operation: cython.pointer, ticket: cython.pointer) -> int:
        """Take over an operation, or NULL for one that could not be made. `ticket` may be NULL."""
        status = self._driver.health()
        if status or not operation:
            free(operation)
            return status or NO_MEMORY
        self._lock()
        operation.ticket = timeline.queued + 1
        if ticket:
            ticket[0] = operation.ticket
        if timeline.first:
            timeline.last.next = operation
        else:
            timeline.first = operation
        timeline.last = operation
        if not timeline.unsent:
            timeline.unsent = operation
        native.store64(cython.address(self._unfinished), self._unfinished + 1)
        native.store64(cython.address(self._frees_queued), self._frees_queued + (operation.action == FREE))
        native.store64(cython.address(timeline.queued), operation.ticket)
        self._advance(timeline)
        if self._unfinished:
            native.pthread_cond_signal(cython.address(self._arrival))
        self._unlock()
        return self._driver.health()

    def query(self, counter: cython.pointer, ticket: int) -> int:
        """OK if one of a timeline's counters has reached `ticket`, else NOT_READY or the failure."""
        if native.load64(counter) < ticket and not self._driver.health():
            self._lock()
            self._advance_all()
            self._unlock()
        # In this order, as a failure sets the counters forward.
        has_reached = cython.declare(cython.bint, native.load64(counter) >= ticket)
        return self._driver.health() or (OK if has_reached else NOT_READY)

    def take_back(self, timeline: cython.pointer, nbytes: int) -> int:
        """Cancel the free of an allocation of about this size, and return its address; or 0.

        Otherwise a loop that runs ahead of the device would fill it with memory that waits to be freed.
        """
        address = cython.declare(uintptr_t, 0)
        frees_done = native.load64(cython.address(self.frees_done))
        if native.load64(cython.address(self._frees_queued)) == frees_done or self._driver.health():
            return 0
        self._lock()
        operation = timeline.first
        while operation and not address:
            if operation.action == FREE and nbytes <= operation.value <= nbytes + nbytes // 4:
                operation.action, address = NOTHING, operation.target
                native.store64(cython.address(self._frees_queued), self._frees_queued - 1)
            operation = operation.next
        self._unlock()
        return address

    def await_free(self, frees_done: int) -> bool:
        """Wait a while for a queued free, if there is one. True if more than `frees_done` have been done."""
        started_ns = now_ns()
        gil = release_gil()
        while (
            native.load64(cython.address(self._frees_queued)) > frees_done
            and native.load64(cython.address(self.frees_done)) == frees_done
            and now_ns() - started_ns < FREE_PATIENCE_NS
        ):
            self.poll()
            back_off(started_ns)
        restore_gil(gil)
        return native.load64(cython.address(self.frees_done)) != frees_done

    def poll(self) -> None:
        """Do what can be done now, unless another thread is at it."""
        if self._is_idle() or native.load32(cython.address(self._contenders)) or self._driver.health():
            return
        if not native.lock_is_taken(cython.address(self._mutex)):
            self._advance_all()
            self._unlock()

    def _advance_all(self) -> None:
        steps = self._steps - 1
        while self._unfinished and steps != self._steps:  # one stream's progress may free another
            steps = self._steps
            timeline = self.timelines
            while timeline:
                if timeline.first:
                    self._advance(timeline)
                timeline = timeline.next

    def _advance(self, timeline: cython.pointer) -> None:
        status = self._driver.failure or self._read_semaphore(timeline) or self._retire(timeline)
        status = status or self._issue(timeline) or self._retire(timeline)
        if status:
            self._fail(status)

    def _read_semaphore(self, timeline: cython.pointer) -> int:
        if timeline.reached == timeline.signalled:
            return OK
        value = cython.declare(uint64_t, 0)
        status = status_of(
            self._driver.call.vkGetSemaphoreCounterValue(
                self._driver.device, timeline.semaphore, cython.address(value)
            )
        )
        # Some drivers show a loss only by setting every semaphore to its highest value.
        if status or value > timeline.signalled:
            return status or LOST
        timeline.reached = value
        return OK

    def _retire(self, timeline: cython.pointer) -> int:
        """Finish, in order, what the device is done with."""
        while timeline.first != timeline.unsent:
            operation = timeline.first
            if operation.action <= SIGNAL:
                if operation.ticket > timeline.reached:
                    break
                status = cython.cast(Queue, timeline.queue).finish(operation)
                if status:
                    return status
                timeline.flying_count -= 1
                timeline.flying_bytes -= operation.nbytes
            elif operation.action == WRITE_FLAG:
                native.store32(cython.cast(cython.pointer[uint32_t], operation.target), operation.value)
            self._drop_first(timeline)
        return OK

    def _drop_first(self, timeline: cython.pointer) -> None:
        operation = timeline.first
        if operation.action == FREE:
            self._allocations.destroy(operation.target)
            native.add64(cython.address(self.frees_done), 1)
        timeline.first = operation.next
        native.store64(cython.address(timeline.completed), operation.ticket)
        native.store64(cython.address(self._unfinished), self._unfinished - 1)
        native.store64(cython.address(self._steps), self._steps + 1)
        free(operation)

    def _issue(self, timeline: cython.pointer) -> int:
        """Let go of as many operations as need not wait."""
        while timeline.unsent:
            operation = timeline.unsent
            status = (
                self._submit(timeline, operation)
                if operation.action <= SIGNAL
                else self._check_wait(operation)
            )
            if status:
                return OK if status == NOT_READY else status
            timeline.unsent = operation.next
        return OK

    def _check_wait(self, operation: cython.pointer) -> int:
        value = cython.declare(uint64_t, operation.value)
        status = cython.declare(cython.int, OK)
        if operation.action == WAIT_FLAG:
            value = native.load32(cython.cast(cython.pointer[uint32_t], operation.target))
        elif operation.action == WAIT_COUNTER:
            value = native.load64(cython.cast(cython.pointer[uint64_t], operation.target))
        elif operation.action == WAIT_SEMAPHORE:
            status = status_of(
                self._driver.call.vkGetSemaphoreCounterValue(
                    self._driver.device, operation.target, cython.address(value)
                )
            )
        return status or (OK if value >= operation.value else NOT_READY)

    def _submit(self, timeline: cython.pointer, operation: cython.pointer) -> int:
        queue = cython.cast(cython.p_void, self._compute)
        if timeline.flying_count and operation.action != DISPATCH and operation.nbytes <= FOLLOWING_BYTES:
            queue = timeline.queue
        elif operation.crosses_link:
            queue = cython.cast(cython.p_void, self._transfer)
        if timeline.flying_count >= FLYING_COUNT or (
            timeline.flying_count > 1 and timeline.flying_bytes >= FLYING_BYTES
        ):
            return NOT_READY
        if (timeline.flying_count and queue != timeline.queue) or not cython.cast(Queue, queue).spare:
            return NOT_READY
        if self._borrower and self._borrower != native.pthread_self():
            return NOT_READY
        status = self._ensure_semaphore(timeline)
        status = status or cython.cast(Queue, queue).submit(operation, timeline.semaphore)
        if status:
            return status
        timeline.queue = queue
        timeline.flying_count += 1
        timeline.flying_bytes += operation.nbytes
        native.store64(cython.address(timeline.signalled), operation.ticket)
        return OK

    def _ensure_semaphore(self, timeline: cython.pointer) -> int:
        """Streams that only wait never need one."""
        if timeline.semaphore:
            return OK
        call, semaphore = cython.address(self._driver.call), cython.cast(Word, 0)
        status = status_of(
            call.vkCreateSemaphore(
                self._driver.device, self._driver.forms.semaphore, 0, cython.address(semaphore)
            )
        )
        if not status:
            timeline.semaphore = semaphore
        return status

    def _fail(self, status: int) -> None:
        """Drop all work and take no more. No flag is raised, so nobody mistakes that for success."""
        started_ns = now_ns()
        timeline = self.timelines
        while timeline and not self._driver.failure:
            # What is in flight may still write memory that our callers are about to give up.
            while not self._read_semaphore(timeline) and timeline.reached < timeline.signalled:
                if now_ns() - started_ns > DRAIN_NS:
                    self._is_stuck = True
                    break
                back_off(started_ns)
            timeline = timeline.next
        self._driver.fail(self._driver.failure or status)
        timeline = self.timelines
        while timeline:
            while timeline.first:
                self._drop_first(timeline)
            timeline.unsent = cython.NULL
            timeline = timeline.next

    def halt(self, status: int) -> bool:
        """Make no more driver calls, and answer every request with `status`. True if the device is idle."""
        self._lock()
        self._fail(status)
        self._driver.fail(status)
        native.pthread_cond_signal(cython.address(self._arrival))
        self._unlock()
        return not self._is_stuck

    def lend_queues(self, lent: bool) -> None:
        """While they are `lent`, only the calling thread submits."""
        self._lock()
        self._borrower = native.pthread_self() if lent else 0
        self._advance_all()
        self._unlock()

    def _serve(self) -> None:
        steps, moved_ns = native.load64(cython.address(self._steps)), now_ns()
        while not self._driver.health():
            if self._is_idle() and now_ns() - moved_ns > LINGER_NS:
                self._lock()
                while not self._unfinished and not self._driver.failure:
                    native.pthread_cond_wait(cython.address(self._arrival), cython.address(self._mutex))
                self._unlock()
                moved_ns = now_ns()
            self.poll()
            previous, steps = steps, native.load64(cython.address(self._steps))
            if steps != previous:
                moved_ns = now_ns()
            doze(moved_ns)
