"""Loading and launching compiled kernels, through NVIDIA's Python bindings."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from cuda.bindings import driver

from memferry.backends.cuda_setup import call, retain_context

# Triton appends pointers to scratch memory, which no kernel of ours uses. The driver reads only those that exist.
_HIDDEN_ARGUMENTS = 4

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
        self._ordinal, self._threads, self._shared_bytes = ordinal, 32 * warps, shared_bytes
        with inside(ordinal):
            self._handle = call(
                driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode()
            )
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self._handle, limit, shared_bytes)

    def launch(self, grid: tuple[int, ...], arguments: tuple[int, ...], stream: int) -> None:
        count = len(arguments) + _HIDDEN_ARGUMENTS
        values = (ctypes.c_int64 * count)(*arguments)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        shape = (*(*grid, 1, 1)[:3], self._threads, 1, 1)
        with inside(self._ordinal):
            call(
                driver.cuLaunchKernel,
                self._handle,
                *shape,
                self._shared_bytes,
                stream,
                ctypes.addressof(pointers),
                0,
            )
