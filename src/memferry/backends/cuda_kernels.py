"""Loading and launching compiled kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cython
from cuda.bindings import driver
from cython.cimports.libc.stdint import int64_t
from cython.cimports.memferry.backends.cuda import CudaBackend
from cython.cimports.memferry.backends.functions import Grid

from memferry.backends.cuda_setup import attribute_of, call, retain_context
from memferry.backends.device import Stream
from memferry.backends.functions import Function

_context_of = cache(retain_context)


def capability(ordinal: int) -> int:
    """Such as 90."""
    major = attribute_of(ordinal, "COMPUTE_CAPABILITY_MAJOR")
    return 10 * major + attribute_of(ordinal, "COMPUTE_CAPABILITY_MINOR")


@contextmanager
def inside(ordinal: int) -> Iterator[None]:
    """Make a device's context current, in the mode that spares other threads' graph captures."""
    call(driver.cuCtxPushCurrent, _context_of(ordinal))
    mode = call(
        driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
        driver.cuCtxPopCurrent()


class CudaFunction(Function):
    """It stays loaded for good."""

    def __init__(self, ordinal: int, cubin: bytes, name: str, warps: int, shared_bytes: int) -> None:
        self._threads, self._shared_bytes = 32 * warps, shared_bytes
        with inside(ordinal):
            handle = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, handle, limit, shared_bytes)
        self._handle = int(handle)

    def queue(self, stream: Stream, grid: Grid, arguments: cython.pointer, count: int) -> int:
        zero = cython.declare(int64_t, 0)
        pointers = cython.declare(cython.p_void[32])
        # Triton appends pointers to scratch memory, which our kernels do not use.
        for index in range(32):
            pointers[index] = arguments + index if index < count else cython.address(zero)
        status = cython.cast(CudaBackend, stream.backend).launch(
            self._handle,
            cython.address(grid.x),
            self._threads,
            self._shared_bytes,
            pointers,
            stream.ref.handle,
        )
        if status:
            with cython.gil:
                stream.backend.check(status, "launch a kernel")
        return 0
