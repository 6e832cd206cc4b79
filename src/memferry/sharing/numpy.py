"""NumPy's own arrays in memferry's memory, through its data allocation handler (NEP 49)."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.cpython.pycapsule import PyCapsule_Destructor, PyCapsule_GetPointer, PyCapsule_New
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import memcpy, memset, strcpy
from cython.cimports.memferry.backends.base import DEVICE, OK, PINNED
from cython.cimports.memferry.memory.allocator import Block
from cython.cimports.memferry.sharing.numpy import (
    ALL_SPARES,
    LINE_BYTES,
    SIZE_CLASSES,
    SPARES,
    Hook,
    Label,
    Py_AddPendingCall,
    PyDataMem_SetHandler,
    PyDataMemAllocator,
)
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import HUGE_PAGE_BYTES
from cython.cimports.posix.mman import MADV_DONTNEED, madvise

from memferry.errors import OutOfMemory, report_slow_path
from memferry.memory.hooks import is_interruption
from memferry.memory.registry import get_resource
from memferry.memory.resource import Resource, require_resource
from memferry.memory.sources import HostMemory
from memferry.sizes import LARGEST

cnp.import_array()

# Below this the C heap is quicker than any pool, and an upload travels inside the command anyway.
SMALLEST_BYTES = cython.declare(cython.size_t, 32 << 10)
HEADER_BYTES = cython.declare(cython.size_t, 64)  # a Block, then a Label
LARGEST_BYTES = cython.declare(cython.size_t, LARGEST)
LAZY_CLEAR_BYTES = cython.declare(cython.size_t, 32 << 20)  # where malloc too leaves it to the kernel

allocating: bool  # for each thread

# Like NumPy's own, this cache of small blocks is guarded by the GIL, which only `_realloc` may lack.
spare_blocks = cython.declare(cython.p_void[ALL_SPARES])
spare_counts = cython.declare(cython.int[SIZE_CLASSES])


@contextmanager
def numpy_allocator(resource: Resource | None = None) -> Iterator[Resource]:
    """Within a `with` block, NumPy's arrays of 32 KiB and more come from `resource`.

    That is the host pool by default. With the pinned one, they upload with no staging. The block concerns
    this thread or asyncio task alone, and its arrays may outlive it.
    """
    source = get_resource(kind="host") if resource is None else resource
    require_resource(source)
    previous = PyDataMem_SetHandler(_new_handler(source))
    try:
        yield source
    finally:
        PyDataMem_SetHandler(previous)


def _new_handler(resource: Resource) -> Any:
    """A capsule, which every array holds and which holds the resource."""
    resource.check_placed()
    if resource.memory_kind == DEVICE:
        raise ValueError("NumPy needs host or pinned memory, not device memory")
    hook = cython.cast(cython.pointer[Hook], calloc(1, cython.sizeof(Hook)))
    if not hook:
        raise MemoryError
    strcpy(hook.handler.name, "memferry")
    hook.handler.version = 1
    hook.handler.allocator = PyDataMemAllocator(hook, _malloc, _calloc, _realloc, _free)
    hook.resource = cython.cast(cython.p_void, resource)
    hook.pinned = resource.memory_kind == PINNED
    while resource.upstream is not None and resource.pads:  # one written in Python may hand out anything
        resource = resource.upstream
    hook.anonymous = isinstance(resource, HostMemory)
    native.keep_object(hook.resource)
    return PyCapsule_New(hook, "mem_handler", cython.cast(PyCapsule_Destructor, _destroy))


def _destroy(capsule: Any) -> None:
    hook = cython.cast(cython.pointer[Hook], PyCapsule_GetPointer(capsule, "mem_handler"))
    native.drop_object(hook.resource)
    free(hook)


def _from_heap(nbytes: int, cleared: bool, has_gil: bool) -> cython.p_void:
    """Unlike malloc's, the data starts on a cache line, which NumPy's vector loops are quicker for."""
    size_class = nbytes // LINE_BYTES
    if has_gil and size_class < SIZE_CLASSES and spare_counts[size_class]:
        spare_counts[size_class] -= 1
        label = cython.cast(
            cython.pointer[Label], spare_blocks[size_class * SPARES + spare_counts[size_class]]
        )
        label.nbytes = nbytes
    else:
        start = malloc(cython.sizeof(Label) + (size_class + 2) * LINE_BYTES)
        if not start:
            return cython.NULL
        data = native.round_up(cython.cast(uintptr_t, start) + cython.sizeof(Label), LINE_BYTES)
        label = cython.cast(cython.pointer[Label], data) - 1
        label[0] = Label(nbytes, cython.NULL, start)
    if cleared:
        memset(label + 1, 0, nbytes)
    return label + 1


def _raise(error: cython.p_void) -> int:
    kept = cython.cast(object, error)
    native.drop_object(error)
    raise kept


def _take_after_reclaiming(resource: Resource, block: cython.pointer, status: int) -> bool:
    try:
        resource._retry(block, cython.NULL, status)
    except OutOfMemory:
        if resource.memory_kind == PINNED:
            report_slow_path("pinned memory is used up, so NumPy gets pageable memory", warn=True)
        return False
    except BaseException as error:
        if not is_interruption(error):
            raise
        # NumPy would lose it, so the interpreter raises it as soon as it runs again: in the main thread only.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and Py_AddPendingCall(_raise, cython.cast(cython.p_void, error)) == 0:
            native.keep_object(cython.cast(cython.p_void, error))
        return False
    return True


def _allocate(hook: cython.pointer, nbytes: int, cleared: bool, has_gil: bool) -> cython.p_void:
    global allocating
    nbytes = min(nbytes, LARGEST_BYTES)
    if nbytes < SMALLEST_BYTES or allocating:  # a resource written in Python may itself use NumPy
        return _from_heap(nbytes, cleared, has_gil)
    # The kernel clears pages as they are touched, as it would for calloc. It takes whole huge pages.
    lazy = cython.declare(cython.bint, cleared and hook.anonymous and nbytes >= LAZY_CLEAR_BYTES)
    span_bytes = native.round_up(nbytes, HUGE_PAGE_BYTES) if lazy else nbytes
    block = cython.declare(
        Block, Block(0, HEADER_BYTES + span_bytes + lazy * HUGE_PAGE_BYTES, cython.NULL, False)
    )
    allocating = True
    status = cython.cast(Resource, hook.resource).take(cython.address(block), cython.NULL)
    taken = cython.declare(cython.bint, status == OK or _recover(hook, cython.address(block), status))
    allocating = False
    if not taken:
        return _from_heap(nbytes, cleared, has_gil) if hook.pinned else cython.NULL
    block.untracked = hook.pinned  # any library may copy from it, on any stream
    start = block.address + HEADER_BYTES
    data = cython.cast(cython.p_char, native.round_up(start, HUGE_PAGE_BYTES) if lazy else start)
    header = cython.cast(cython.pointer[Block], data - HEADER_BYTES)
    header[0] = block
    (cython.cast(cython.pointer[Label], data) - 1)[0] = Label(nbytes, header, cython.NULL)
    if cleared and not (lazy and madvise(data, span_bytes, MADV_DONTNEED) == 0):
        memset(data, 0, nbytes)
    return data


def _deallocate(hook: cython.pointer, data: cython.p_void, has_gil: bool) -> None:
    label = cython.cast(cython.pointer[Label], data) - 1
    size_class = label.nbytes // LINE_BYTES
    if label.block:
        block = label.block[0]
        if native.Py_IsInitialized():
            cython.cast(Resource, hook.resource).give(cython.address(block), cython.NULL)
    elif has_gil and size_class < SIZE_CLASSES and spare_counts[size_class] < SPARES:
        spare_blocks[size_class * SPARES + spare_counts[size_class]] = label
        spare_counts[size_class] += 1
    else:
        free(label.start)


def _recover(hook: cython.pointer, block: cython.pointer, status: int) -> bool:
    with cython.gil:
        return _take_after_reclaiming(cython.cast(Resource, hook.resource), block, status)


def _malloc(hook: cython.p_void, nbytes: int) -> cython.p_void:
    return _allocate(cython.cast(cython.pointer[Hook], hook), nbytes, False, True)


def _calloc(hook: cython.p_void, count: int, itemsize: int) -> cython.p_void:
    return _allocate(cython.cast(cython.pointer[Hook], hook), count * itemsize, True, True)


def _realloc(context: cython.p_void, data: cython.p_void, nbytes: int) -> cython.p_void:
    hook = cython.cast(cython.pointer[Hook], context)
    if not data:
        return _allocate(hook, nbytes, False, False)
    held_bytes = (cython.cast(cython.pointer[Label], data) - 1).nbytes
    if held_bytes // 2 < nbytes <= held_bytes:
        return data
    # NumPy's text readers grow an array in small steps, which must not copy it each time.
    moved = (
        _allocate(hook, held_bytes * 3 // 2, False, False)
        if held_bytes < nbytes < held_bytes * 3 // 2
        else cython.NULL
    )
    if not moved:
        moved = _allocate(hook, nbytes, False, False)
    if moved:
        memcpy(moved, data, min(nbytes, held_bytes))
        _deallocate(hook, data, False)
    return moved


def _free(hook: cython.p_void, data: cython.p_void, nbytes: int) -> None:
    """NumPy's `nbytes` is not always what it asked for, so the label decides."""
    if data:
        _deallocate(cython.cast(cython.pointer[Hook], hook), data, True)
