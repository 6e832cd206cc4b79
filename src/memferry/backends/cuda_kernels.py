"""Loading and launching compiled kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cython
from cuda.bindings import driver
from cython.cimports.libc.stdint import int64_t
from cython.cimports.memferry.backends.cuda import CudaBackend

from memferry.backends.cuda_setup import call, retain_context
from memferry.backends.device import Stream

MOST_ARGUMENTS = cython.declare(cython.int, 28)

_context_of = cache(retain_context)


def capability(ordinal: int) -> int:
    """Such as 90."""
    kinds = driver.CUdevice_attribute
    major, minor = (
        call(driver.cuDeviceGetAttribute, kind, call(driver.cuDeviceGet, ordinal))
        for kind in (
            kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return int(10 * major + minor)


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


class Function:
    """A kernel whose arguments are 64-bit integers. It stays loaded for good."""

    def __init__(self, ordinal: int, cubin: bytes, name: str, warps: int, shared_bytes: int) -> None:
        self._threads, self._shared_bytes = 32 * warps, shared_bytes
        with inside(ordinal):
            handle = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, handle, limit, shared_bytes)
        self._handle = int(handle)

    def launch(self, stream: Stream, grid: tuple[int, ...], arguments: tuple[int, ...]) -> int:
        sizes = cython.declare(cython.uint[3], [1, 1, 1])
        values = cython.declare(int64_t[32])
        pointers = cython.declare(cython.p_void[32])
        if len(arguments) > MOST_ARGUMENTS or len(grid) > 3:
            raise ValueError(f"a kernel has at most {MOST_ARGUMENTS} arguments and 3 axes")
        for axis in range(len(grid)):
            sizes[axis] = grid[axis]
        # Triton appends pointers to scratch memory, which our kernels do not use: they get zeros.
        for index in range(32):
            values[index] = arguments[index] if index < len(arguments) else 0
            pointers[index] = values + index
        backend = cython.declare(CudaBackend, stream.backend)
        with cython.nogil:
            status = backend.launch(
                self._handle, sizes, self._threads, self._shared_bytes, pointers, stream.ref.handle
            )
        return backend.check(status, "launch a kernel")
