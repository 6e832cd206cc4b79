"""Transfers as users of other libraries write them, and the bare link."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import Contender, gpu_cupy, gpu_torch, installed, require_equal


@dataclass(frozen=True)
class Peer:
    upload: Callable[[Any], Any]
    download: Callable[[Any], Any]
    settle: Callable[[Any], object] = lambda uploaded: None  # for an upload that returns before it is over
    remembers: bool = False  # it downloads an array only once


def find_peers(device: mf.Device) -> dict[str, Peer]:
    if device.kind == "cpu":
        return {"NumPy": Peer(np.copy, np.copy)}
    peers = {}
    if torch := gpu_torch(device):
        peers["PyTorch"] = Peer(lambda array: torch.from_numpy(array).cuda(), torch.Tensor.cpu)
    if cupy := gpu_cupy(device):
        peers["CuPy"] = Peer(cupy.asarray, cupy.ndarray.get, lambda _: cupy.cuda.Stream.null.synchronize())
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if (jax := installed("jax")) and jax.default_backend() == "gpu":
        upload = partial(jax.device_put, device=jax.devices()[device.index])
        peers["JAX"] = Peer(upload, np.asarray, jax.block_until_ready, remembers=True)
    return peers


def cuda_driver(device: mf.Device) -> Any:
    """NVIDIA's bindings, with the device's context made current."""
    from cuda.bindings import driver

    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(device.index)[1])[1])
    return driver


def default_stream_waiter(device: mf.Device) -> Callable[[], object]:
    """The cheapest way to wait for the default stream."""
    if device.kind == "cpu":
        return device.default_stream.synchronize
    driver = cuda_driver(device)
    return partial(driver.cuStreamSynchronize, driver.CUstream(0))


def link(device: mf.Device, data: Any, upward: bool) -> Contender:
    """One copy from or to pinned memory, made by the driver alone. On a CPU device, one memcpy."""
    on_device = mf.to_device(data, device)
    pinned = mf.pinned_empty(data.shape, data.dtype, device=device)
    pinned[:] = data if upward else 0
    wait = default_stream_waiter(device)
    if device.kind == "cpu":
        ends: list[Any] = [np.asarray(on_device), pinned]
        start: Callable[[], object] = partial(np.copyto, *(ends if upward else ends[::-1]))
    else:
        addresses = [on_device.ptr, pinned.ctypes.data]
        start = partial(
            cuda_driver(device).cuMemcpyAsync, *(addresses if upward else addresses[::-1]), data.nbytes, 0
        )
    if upward:
        mf.copy(on_device, ~data).wait()

    def check(_: object) -> None:
        require_equal(mf.to_host(on_device) if upward else pinned, data)

    return Contender(lambda _: (start(), wait()), lambda: None, check)
