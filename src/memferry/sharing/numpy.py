"""NumPy's own arrays in memferry's memory, through its data allocation handler (NEP 49)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.cpython.pycapsule import PyCapsule_Destructor, PyCapsule_GetPointer, PyCapsule_New
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcpy, memset, strcpy
from cython.cimports.memferry.backends.base import DEVICE, OK, PINNED
from cython.cimports.memferry.memory.resource import Block
from cython.cimports.memferry.sharing.numpy import (
    Hook,
    Label,
    PyDataMem_DefaultHandler,
    PyDataMem_Handler,
    PyDataMem_SetHandler,
    PyDataMemAllocator,
)
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import HUGE_PAGE_BYTES
from cython.cimports.posix.mman import MADV_DONTNEED, madvise

from memferry.errors import OutOfMemory, report_slow_path
from memferry.memory.registry import get_resource
from memferry.memory.resource import Resource
from memferry.memory.sources import HostMemory
from memferry.sizes import LARGEST

cnp.import_array()

# Below this NumPy's own cache is quicker than any pool, and an upload travels inside the command anyway.
SMALLEST_BYTES = cython.declare(cython.size_t, 32 << 10)
HEADER_BYTES = cython.declare(cython.size_t, 64)  # a Block, then a Label
LARGEST_BYTES = cython.declare(cython.size_t, LARGEST)
LAZY_CLEAR_BYTES = cython.declare(cython.size_t, 32 << 20)  # where malloc too leaves it to the kernel

numpy_own = cython.declare(
    PyDataMemAllocator,
    cython.cast(
        cython.pointer[PyDataMem_Handler],
        PyCapsule_GetPointer(cython.cast(object, PyDataMem_DefaultHandler), "mem_handler"),
    ).allocator,
)


@contextmanager
def numpy_allocator(resource: Resource | None = None) -> Iterator[Resource]:
    """Within a `with` block, NumPy's arrays of 32 KiB and more come from `resource`.

    That is the host pool by default. With the pinned one, they upload with no staging. The block concerns
    this thread or asyncio task alone, and its arrays may outlive it.
    """
    source = get_resource(kind="host") if resource is None else resource
    if not isinstance(source, Resource):
        raise TypeError(f"expected a memferry resource, not {type(source).__name__}")
    previous = PyDataMem_SetHandler(_new_handler(source))
    try:
        yield source
    finally:
        PyDataMem_SetHandler(previous)


def _new_handler(resource: Resource) -> Any:
    """A capsule, which every array holds and which holds the resource."""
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


def _from_numpy(nbytes: int, cleared: bool) -> cython.p_void:
    whole_bytes = nbytes + cython.sizeof(Label)
    memory = (
        numpy_own.calloc(numpy_own.ctx, whole_bytes, 1)
        if cleared
        else numpy_own.malloc(numpy_own.ctx, whole_bytes)
    )
    label = cython.cast(cython.pointer[Label], memory)
    if not label:
        return cython.NULL
    label[0] = Label(nbytes, cython.NULL)
    return label + 1


def _take_after_reclaiming(resource: Resource, block: cython.pointer, status: int) -> bool:
    try:
        resource._retry(block, cython.NULL, status)
    except OutOfMemory:
        if resource.memory_kind == PINNED:
            report_slow_path("pinned memory is used up, so NumPy gets pageable memory", warn=True)
        return False
    return True


def _clear(hook: cython.pointer, data: cython.p_char, nbytes: int) -> None:
    start = cython.cast(uintptr_t, data)
    low = native.round_up(start, HUGE_PAGE_BYTES) - start
    high = (start + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES - start
    if hook.anonymous and nbytes >= LAZY_CLEAR_BYTES and madvise(data + low, high - low, MADV_DONTNEED) == 0:
        memset(data, 0, low)
        memset(data + high, 0, nbytes - high)
    else:
        memset(data, 0, nbytes)


def _allocate(hook: cython.pointer, nbytes: int, cleared: bool) -> cython.p_void:
    if nbytes < SMALLEST_BYTES:
        return _from_numpy(nbytes, cleared)
    block = cython.declare(Block, Block(0, min(nbytes, LARGEST_BYTES) + HEADER_BYTES, cython.NULL, False))
    status = cython.cast(Resource, hook.resource).take(cython.address(block), cython.NULL)
    if status != OK and not _recover(hook, cython.address(block), status):
        return _from_numpy(nbytes, cleared) if hook.pinned else cython.NULL
    block.untracked = hook.pinned  # any library may copy from it, on any stream
    header = cython.cast(cython.pointer[Block], block.address)
    header[0] = block
    data = cython.cast(cython.p_char, header) + HEADER_BYTES
    (cython.cast(cython.pointer[Label], data) - 1)[0] = Label(nbytes, header)
    if cleared:
        _clear(hook, data, nbytes)
    return data


def _recover(hook: cython.pointer, block: cython.pointer, status: int) -> bool:
    with cython.gil:
        return _take_after_reclaiming(cython.cast(Resource, hook.resource), block, status)


def _malloc(hook: cython.p_void, nbytes: int) -> cython.p_void:
    return _allocate(cython.cast(cython.pointer[Hook], hook), nbytes, False)


def _calloc(hook: cython.p_void, count: int, itemsize: int) -> cython.p_void:
    return _allocate(cython.cast(cython.pointer[Hook], hook), count * itemsize, True)


def _realloc(hook: cython.p_void, data: cython.p_void, nbytes: int) -> cython.p_void:
    if not data:
        return _malloc(hook, nbytes)
    label = cython.cast(cython.pointer[Label], data) - 1
    if label.block and label.block.nbytes // 2 < nbytes + HEADER_BYTES <= label.block.nbytes:
        label.nbytes = nbytes
        return data
    # NumPy's text readers grow an array in small steps, which must not copy it each time.
    grown = (
        _malloc(hook, max(nbytes, label.nbytes * 3 // 2))
        if nbytes > label.nbytes >= SMALLEST_BYTES
        else cython.NULL
    )
    moved = grown if grown else _malloc(hook, nbytes)
    if moved:
        memcpy(moved, data, min(nbytes, label.nbytes))
        _free(hook, data, 0)
    return moved


def _free(hook: cython.p_void, data: cython.p_void, nbytes: int) -> None:
    """NumPy's `nbytes` is not always what it asked for, so the label decides."""
    if not data:
        return
    label = cython.cast(cython.pointer[Label], data) - 1
    if not label.block:
        numpy_own.free(numpy_own.ctx, label, label.nbytes + cython.sizeof(Label))
    elif native.Py_IsInitialized():
        block = label.block[0]
        cython.cast(Resource, cython.cast(cython.pointer[Hook], hook).resource).give(
            cython.address(block), cython.NULL
        )
