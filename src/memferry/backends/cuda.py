"""The CUDA back end: the driver's own functions, called through pointers, in a device's primary context."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cython
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.string import memset
from cython.cimports.memferry.backends.base import DEVICE, EXITING, FORKED, HOST, OK, PINNED, Region
from cython.cimports.memferry.backends.cuda import CopyAttributes, Driver, Visit, Word
from cython.cimports.memferry.system import native

from memferry.backends import cuda_setup
from memferry.backends.base import Backend

# From cuda.h.
STREAM_NON_BLOCKING = cython.declare(cython.int, 1)
EVENT_DISABLE_TIMING = cython.declare(cython.int, 2)
REGISTER_PORTABLE_AND_MAPPED = cython.declare(cython.int, 3)
ATTACH_GLOBAL = cython.declare(cython.int, 1)
DEVICE_CPU = cython.declare(cython.int, -1)
CAPTURE_MODE_RELAXED = cython.declare(cython.int, 2)
SOURCE_ORDER_STREAM = cython.declare(cython.int, 1)
POOL_RELEASE_THRESHOLD = cython.declare(cython.int, 4)
MEMORY_TYPE_HOST = cython.declare(cython.uint, 1)
MEMORY_TYPE_DEVICE = cython.declare(cython.uint, 2)
ERROR_INVALID_CONTEXT = cython.declare(cython.int, 201)
ERROR_CAPTURE_IMPLICIT = cython.declare(cython.int, 906)
# CU_POINTER_ATTRIBUTE_: MEMORY_TYPE, RANGE_START_ADDR, RANGE_SIZE, DEVICE_ORDINAL
REGION_ATTRIBUTES = cython.declare(cython.int[4], [2, 11, 12, 9])

driver = cython.declare(Driver)
forked = cython.declare(cython.bint, False)


def _bind(slot: cython.p_void, address: int) -> int:
    cython.cast(cython.pointer[Word], slot)[0] = address
    return 0


def bind_driver() -> None:
    """Look up the driver's functions, once it has been initialised."""
    find = cuda_setup.find_function
    _bind(cython.address(driver.cuCtxGetCurrent), find("cuCtxGetCurrent"))
    _bind(cython.address(driver.cuCtxGetDevice), find("cuCtxGetDevice"))
    _bind(cython.address(driver.cuCtxPushCurrent), find("cuCtxPushCurrent"))
    _bind(cython.address(driver.cuCtxPopCurrent), find("cuCtxPopCurrent"))
    _bind(cython.address(driver.cuCtxRecordEvent), find("cuCtxRecordEvent", 12050))
    _bind(cython.address(driver.cuThreadExchangeStreamCaptureMode), find("cuThreadExchangeStreamCaptureMode"))
    _bind(cython.address(driver.cuMemGetInfo), find("cuMemGetInfo"))
    _bind(cython.address(driver.cuMemAlloc), find("cuMemAlloc"))
    _bind(cython.address(driver.cuMemAllocManaged), find("cuMemAllocManaged"))
    _bind(cython.address(driver.cuMemPrefetchAsync), find("cuMemPrefetchAsync"))
    _bind(cython.address(driver.cuMemFree), find("cuMemFree"))
    _bind(cython.address(driver.cuMemAllocFromPoolAsync), find("cuMemAllocFromPoolAsync"))
    _bind(cython.address(driver.cuMemFreeAsync), find("cuMemFreeAsync"))
    _bind(cython.address(driver.cuMemPoolSetAttribute), find("cuMemPoolSetAttribute"))
    _bind(cython.address(driver.cuMemHostRegister), find("cuMemHostRegister"))
    _bind(cython.address(driver.cuMemHostUnregister), find("cuMemHostUnregister"))
    _bind(cython.address(driver.cuMemHostGetDevicePointer), find("cuMemHostGetDevicePointer"))
    _bind(cython.address(driver.cuPointerGetAttributes), find("cuPointerGetAttributes"))
    _bind(cython.address(driver.cuStreamCreate), find("cuStreamCreate"))
    _bind(cython.address(driver.cuStreamDestroy), find("cuStreamDestroy"))
    _bind(cython.address(driver.cuStreamGetId), find("cuStreamGetId"))
    _bind(cython.address(driver.cuStreamGetCtx), find("cuStreamGetCtx"))
    _bind(cython.address(driver.cuStreamQuery), find("cuStreamQuery"))
    _bind(cython.address(driver.cuStreamSynchronize), find("cuStreamSynchronize"))
    _bind(cython.address(driver.cuStreamIsCapturing), find("cuStreamIsCapturing"))
    _bind(cython.address(driver.cuStreamWaitEvent), find("cuStreamWaitEvent"))
    _bind(cython.address(driver.cuStreamWriteValue32), find("cuStreamWriteValue32"))
    _bind(cython.address(driver.cuStreamWaitValue32), find("cuStreamWaitValue32"))
    _bind(cython.address(driver.cuMemcpyAsync), find("cuMemcpyAsync"))
    _bind(cython.address(driver.cuMemcpyPeerAsync), find("cuMemcpyPeerAsync"))
    _bind(cython.address(driver.cuMemsetD8Async), find("cuMemsetD8Async"))
    _bind(cython.address(driver.cuLaunchKernel), find("cuLaunchKernel"))
    _bind(cython.address(driver.cuEventCreate), find("cuEventCreate"))
    _bind(cython.address(driver.cuEventDestroy), find("cuEventDestroy"))
    _bind(cython.address(driver.cuEventRecord), find("cuEventRecord"))
    _bind(cython.address(driver.cuEventQuery), find("cuEventQuery"))
    _bind(cython.address(driver.cuMemcpyBatchAsync), cuda_setup.find_batch_copy())
    # Python's hooks run in the order of their making, and older ones than this call the back end.
    native.pthread_atfork(cython.NULL, cython.NULL, _disown_driver)


def _disown_driver() -> None:
    global forked
    forked = True


def current_ordinal() -> int:
    """The calling thread's current device, as PyTorch and CuPy set it."""
    ordinal = cython.declare(cython.int, 0)
    return 0 if forked or driver.cuCtxGetDevice(cython.address(ordinal)) else ordinal


def _region(address: int) -> Region:
    region = cython.declare(Region, Region(HOST, 0, 0, -1))
    memory_type = cython.declare(cython.uint, 0)
    values = cython.declare(cython.p_void[4])
    values[0] = cython.address(memory_type)
    values[1] = cython.address(region.start)
    values[2] = cython.address(region.nbytes)
    values[3] = cython.address(region.ordinal)
    if not forked and driver.cuPointerGetAttributes(4, REGION_ATTRIBUTES, values, address) == OK:
        if memory_type == MEMORY_TYPE_HOST:
            region.kind = PINNED
        elif memory_type == MEMORY_TYPE_DEVICE:
            region.kind = DEVICE
    return region


def ordinal_of(address: int) -> int:
    """The device whose memory holds `address`, or -1 for host memory."""
    region = _region(address)
    return region.ordinal if region.kind == DEVICE else -1


def _leave(visit: Visit, status: int) -> int:
    popped = cython.declare(Word)
    if visit.status == OK:
        driver.cuThreadExchangeStreamCaptureMode(cython.address(visit.capture_mode))
        if visit.pushed:
            driver.cuCtxPopCurrent(cython.address(popped))
    return status


class CudaBackend(Backend):
    def __init__(self, ordinal: int, sibling: Backend | None) -> None:
        self.ordinal = ordinal
        self.model, self.total_bytes = cuda_setup.describe(ordinal)
        self.check(FORKED if forked else OK, "start")
        self._context = cuda_setup.retain_context(ordinal)
        attribute = partial(cuda_setup.attribute_of, ordinal)
        self._shares_addresses = attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")
        self._can_prefetch = attribute("CONCURRENT_MANAGED_ACCESS")
        self.reads_pageable = attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES") != 0
        self.enlist(sibling)

    def _enter(self) -> Visit:
        """Make our context current, in relaxed mode so that nobody's graph capture is broken."""
        visit = cython.declare(Visit, Visit(OK, False, CAPTURE_MODE_RELAXED))
        current = cython.declare(Word, 0)
        if forked or not native.Py_IsInitialized():
            visit.status = FORKED if forked else EXITING
            return visit
        driver.cuCtxGetCurrent(cython.address(current))
        if current != self._context:
            visit.pushed = True
            visit.status = driver.cuCtxPushCurrent(self._context)
        if visit.status == OK:
            driver.cuThreadExchangeStreamCaptureMode(cython.address(visit.capture_mode))
        return visit

    def call_safely(self, action: Callable[[], Any]) -> Any:
        visit = self._enter()
        try:
            return action()
        finally:
            _leave(visit, OK)

    def open_pool(self, private: bool, release_threshold: int | None) -> int:
        return self.call_safely(partial(cuda_setup.open_pool, self.ordinal, private, release_threshold))

    def trim_pool(self, pool: int) -> None:
        if not forked and native.Py_IsInitialized():
            self.call_safely(partial(cuda_setup.trim_pool, pool))

    def close_pool(self, pool: int) -> None:
        if not forked:
            self.call_safely(partial(cuda_setup.close_pool, pool))

    def measure_free(self, nbytes: cython.pointer) -> int:
        total = cython.declare(cython.size_t, 0)
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemGetInfo(nbytes, cython.address(total)))

    def explain(self, status: int) -> str:
        return cuda_setup.explain(status)

    def allocate(self, nbytes: int, address: cython.pointer) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemAlloc(address, nbytes))

    def free(self, address: int, nbytes: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemFree(address))

    def allocate_managed(self, nbytes: int, address: cython.pointer) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemAllocManaged(address, nbytes, ATTACH_GLOBAL))

    def prefetch(self, address: int, nbytes: int, to_host: bool, stream: int) -> int:
        if not self._can_prefetch:  # the driver would refuse, and the memory migrates without the hint
            return OK
        target = DEVICE_CPU if to_host else self.ordinal
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemPrefetchAsync(address, nbytes, target, stream))

    def allocate_async(self, pool: int, nbytes: int, stream: int, address: cython.pointer) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemAllocFromPoolAsync(address, nbytes, pool, stream))

    def free_async(self, address: int, nbytes: int, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemFreeAsync(address, stream))

    def set_release_threshold(self, pool: int, nbytes: int) -> int:
        visit = self._enter()
        value = cython.address(nbytes)
        return _leave(
            visit, visit.status or driver.cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, value)
        )

    def pin(self, address: int, nbytes: int) -> int:
        visit = self._enter()
        status = visit.status or driver.cuMemHostRegister(address, nbytes, REGISTER_PORTABLE_AND_MAPPED)
        return _leave(visit, status)

    def unpin(self, address: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemHostUnregister(address))

    def locate(self, address: int) -> Region:
        visit = self._enter()
        region = _region(address)
        _leave(visit, OK)
        return region

    def create_stream(self, stream: cython.pointer) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuStreamCreate(stream, STREAM_NON_BLOCKING))

    def destroy_stream(self, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuStreamDestroy(stream))

    def identify_stream(self, stream: int, id: cython.pointer) -> int:
        context = cython.declare(Word, 0)
        visit = self._enter()
        status = visit.status or driver.cuStreamGetCtx(stream, cython.address(context))
        if status == OK and context != self._context:
            status = ERROR_INVALID_CONTEXT
        return _leave(visit, status or driver.cuStreamGetId(stream, id))

    def query_stream(self, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuStreamQuery(stream))

    def synchronize(self, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        capture = cython.declare(cython.int, 0)
        visit = self._enter()
        status = _leave(visit, visit.status or driver.cuStreamIsCapturing(stream, cython.address(capture)))
        return status == ERROR_CAPTURE_IMPLICIT or (status == OK and capture != 0)

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemcpyAsync(dst, src, nbytes, stream))

    def copy_many(
        self, dsts: cython.pointer, srcs: cython.pointer, sizes: cython.pointer, count: int, stream: int
    ) -> int:
        # A batch is refused on the default stream.
        if count < 4 or not stream or not driver.cuMemcpyBatchAsync:
            return Backend.copy_many(self, dsts, srcs, sizes, count, stream)
        attributes = cython.declare(CopyAttributes)
        memset(cython.address(attributes), 0, cython.sizeof(attributes))
        attributes.source_order = SOURCE_ORDER_STREAM
        first = cython.declare(cython.size_t, 0)
        visit = self._enter()
        status = visit.status or driver.cuMemcpyBatchAsync(
            dsts, srcs, sizes, count, cython.address(attributes), cython.address(first), 1, stream
        )
        return _leave(visit, status)

    def copy_from_peer(self, dst: int, peer: Backend, src: int, nbytes: int, stream: int) -> int:
        source = cython.cast(CudaBackend, peer)._context
        visit = self._enter()
        status = visit.status or driver.cuMemcpyPeerAsync(dst, self._context, src, source, nbytes, stream)
        return _leave(visit, status)

    def put(self, dst: int, src: int, nbytes: int, stream: int) -> int:
        return self.copy(dst, src, nbytes, stream)

    def zero(self, address: int, nbytes: int, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuMemsetD8Async(address, 0, nbytes, stream))

    def launch(
        self,
        function: int,
        grid: cython.pointer,
        threads: int,
        shared_bytes: int,
        arguments: cython.pointer,
        stream: int,
    ) -> int:
        visit = self._enter()
        status = visit.status or driver.cuLaunchKernel(
            function, grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes, stream, arguments, cython.NULL
        )
        return _leave(visit, status)

    def create_event(self, event: cython.pointer) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuEventCreate(event, EVENT_DISABLE_TIMING))

    def destroy_event(self, event: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuEventDestroy(event))

    def record(self, event: int, stream: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuEventRecord(event, stream))

    def query_event(self, event: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuEventQuery(event))

    def wait_event(self, stream: int, event: int) -> int:
        visit = self._enter()
        return _leave(visit, visit.status or driver.cuStreamWaitEvent(stream, event, 0))

    def wait_device(self, stream: int, device: Backend) -> int:
        event = cython.declare(uintptr_t, 0)
        status = device.create_event(cython.address(event))
        if status == OK:
            context = cython.cast(CudaBackend, device)._context
            status = driver.cuCtxRecordEvent(context, event) or self.wait_event(stream, event)
            device.destroy_event(event)
        return status

    def _map(self, flag: cython.pointer, mapped: cython.pointer) -> int:
        mapped[0] = cython.cast(Word, flag)
        return OK if self._shares_addresses else driver.cuMemHostGetDevicePointer(mapped, flag, 0)

    def write_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        mapped = cython.declare(Word, 0)
        visit = self._enter()
        status = visit.status or self._map(flag, cython.address(mapped))
        return _leave(visit, status or driver.cuStreamWriteValue32(stream, mapped, value, 0))

    def wait_flag(self, stream: int, flag: cython.pointer, value: int) -> int:
        mapped = cython.declare(Word, 0)
        visit = self._enter()
        status = visit.status or self._map(flag, cython.address(mapped))
        return _leave(visit, status or driver.cuStreamWaitValue32(stream, mapped, value, 0))
