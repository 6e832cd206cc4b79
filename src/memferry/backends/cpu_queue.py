"""The streams of a CPU device: queues of operations, each served in order by its own thread.

A queue is reused but never freed, and its counters only grow, as `marks` needs.
"""

import os

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.memferry.backends.base import NO_MEMORY, NO_THREAD, OK
from cython.cimports.memferry.backends.cpu_queue import (
    COPY,
    PUT,
    UNMAP,
    WAIT_FLAG,
    WAIT_QUEUE,
    WRITE_FLAG,
    ZERO,
    Action,
    Operation,
    Queue,
)
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import unmap_pages
from cython.cimports.memferry.system.threads import back_off, now_ns, spawn

# On an idle queue, less than this is done on the spot: waking the thread would take longer.
INLINE_BYTES = cython.declare(cython.size_t, 512 * 1024)

queues = cython.declare(cython.pointer[Queue])
queues_mutex = cython.declare(native.pthread_mutex_t)
last_id = cython.declare(uint64_t, 0)


def _is_spare(queue: cython.pointer) -> bool:
    if native.load32(cython.address(queue.in_use)):
        return False
    return has_reached(queue, native.load64(cython.address(queue.submitted)))


def open_queue(ordinal: int) -> cython.pointer:
    """A new queue or, as a driver would hand out, a closed one under a new id. NULL if out of memory."""
    global queues, last_id
    native.lock(cython.address(queues_mutex))
    queue = queues
    while queue and not _is_spare(queue):
        queue = queue.next
    if not queue:
        queue = cython.cast(cython.pointer[Queue], calloc(1, cython.sizeof(Queue)))
        if queue:
            queue.next = queues
            queues = queue
    if queue:
        last_id += 1
        queue.id = last_id
        native.store32(cython.address(queue.ordinal), ordinal)
        native.store32(cython.address(queue.in_use), True)
    native.unlock(cython.address(queues_mutex))
    return queue


def first_queue() -> cython.pointer:
    """The head of the list of all queues, which only ever grows at the front."""
    native.lock(cython.address(queues_mutex))
    queue = queues
    native.unlock(cython.address(queues_mutex))
    return queue


def is_queue(handle: int, ordinal: int) -> bool:
    queue = first_queue()
    while queue and cython.cast(uintptr_t, queue) != handle:
        queue = queue.next
    return (
        queue != cython.NULL and native.load32(cython.address(queue.in_use)) != 0 and queue.ordinal == ordinal
    )


def has_reached(queue: cython.pointer, ticket: int) -> bool:
    return native.load64(cython.address(queue.completed)) >= ticket


def enqueue(queue: cython.pointer, action: Action, target: int, operand: int, nbytes: int) -> int:
    operation = cython.declare(Operation, Operation(action, target, operand, nbytes, cython.NULL))
    status = cython.declare(cython.int, OK)
    native.lock(cython.address(queue.mutex))
    idle = has_reached(queue, queue.submitted)
    if not (idle and (nbytes < INLINE_BYTES or action == UNMAP) and _attempt(cython.address(operation))):
        queue.has_thread = queue.has_thread or spawn(_serve, queue, "memferry-cpu")
        queued = cython.cast(cython.pointer[Operation], malloc(cython.sizeof(Operation)))
        if queued and queue.has_thread:
            queued[0] = operation
            if queue.first:
                queue.last.next = queued
            else:
                queue.first = queued
            queue.last = queued
            native.store64(cython.address(queue.submitted), queue.submitted + 1)
            native.pthread_cond_signal(cython.address(queue.arrival))
        else:
            status = NO_THREAD if queued else NO_MEMORY
            free(queued)
    native.unlock(cython.address(queue.mutex))
    return status


def _attempt(operation: cython.pointer) -> bool:
    """Carry out an operation. False if it is a wait that is not over."""
    target = cython.cast(cython.p_void, operation.target)
    if operation.action in (COPY, PUT):
        memcpy(target, cython.cast(cython.p_void, operation.operand), operation.nbytes)
        if operation.action == PUT:
            free(cython.cast(cython.p_void, operation.operand))
    elif operation.action == ZERO:
        memset(target, 0, operation.nbytes)
    elif operation.action == UNMAP:
        unmap_pages(operation.target, operation.nbytes)
    elif operation.action == WRITE_FLAG:
        native.store32(cython.cast(cython.pointer[uint32_t], target), operation.operand)
    elif operation.action == WAIT_FLAG:
        return native.load32(cython.cast(cython.pointer[uint32_t], target)) >= operation.operand
    elif operation.action == WAIT_QUEUE:
        return has_reached(cython.cast(cython.pointer[Queue], target), operation.operand)
    return True


def _serve(argument: cython.p_void) -> cython.p_void:
    queue = cython.cast(cython.pointer[Queue], argument)
    while True:
        native.lock(cython.address(queue.mutex))
        while not queue.first:
            native.pthread_cond_wait(cython.address(queue.arrival), cython.address(queue.mutex))
        operation = queue.running = queue.first
        queue.first = operation.next
        native.unlock(cython.address(queue.mutex))
        started_ns = now_ns()
        while not _attempt(operation):
            back_off(started_ns)
        native.lock(cython.address(queue.mutex))
        queue.running = cython.NULL
        native.add64(cython.address(queue.completed), 1)
        native.unlock(cython.address(queue.mutex))
        free(operation)


def _is_at_work(queue: cython.pointer) -> bool:
    """False if it is idle, or held up by a wait."""
    native.lock(cython.address(queue.mutex))
    at_work = not has_reached(queue, queue.submitted)
    if queue.running and queue.running.action in (WAIT_FLAG, WAIT_QUEUE):
        at_work = _attempt(queue.running)
    native.unlock(cython.address(queue.mutex))
    return at_work


def _finish_before_fork() -> None:
    """Calls return while their work is still queued, and a child would never get it done."""
    started_ns = now_ns()
    previous = cython.declare(uint64_t, 0)
    completed = cython.declare(uint64_t)
    at_work = cython.declare(cython.bint, True)
    while at_work:
        at_work, completed = False, 0
        queue = first_queue()
        while queue:
            at_work |= _is_at_work(queue)
            completed += native.load64(cython.address(queue.completed))
            queue = queue.next
        # What one queue has finished meanwhile may have ended another's wait.
        at_work |= completed != previous
        previous = completed
        back_off(started_ns)


def _forget_parent_work() -> None:
    """A forked child has none of the threads, nor the staging memory that their operations name."""
    memset(cython.address(queues_mutex), 0, cython.sizeof(queues_mutex))
    queue = queues
    while queue:
        memset(cython.address(queue.mutex), 0, cython.sizeof(queue.mutex))
        memset(cython.address(queue.arrival), 0, cython.sizeof(queue.arrival))
        queue.first = queue.running = cython.NULL
        queue.completed = queue.submitted
        queue.has_thread = False
        queue = queue.next


os.register_at_fork(before=_finish_before_fork, after_in_child=_forget_parent_work)
