"""One way to make and read arrays of bytes in each library."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import gpu_cupy, gpu_torch, installed

ROW_BYTES = 1024  # arrays have rows, so that no axis is too long for a 32-bit index


@dataclass(frozen=True)
class Library:
    full: Callable[[tuple[int, int], int], Any]  # it need not wait for the device
    read: Callable[[Any], Any]
    on_new_stream: Callable[[], AbstractContextManager[Any]] = nullcontext


def _own_full(shape: tuple[int, int], value: int) -> Any:
    return mf.to_device(np.full(shape, value, np.uint8)) if value else mf.zeros(shape, np.uint8)


def _numba_full(cuda: Any, shape: tuple[int, int], value: int) -> Any:
    array = cuda.device_array(shape, np.uint8)
    array.gpu_data.memset(value)
    return array


def _numba() -> Any:
    try:
        cuda = importlib.import_module("numba.cuda")
        return cuda if cuda.is_available() else None
    except (ImportError, AttributeError) as error:  # it lags behind NumPy
        print(f"Numba is left out: {error}", file=sys.stderr)
        return None


def libraries(with_jax: bool) -> dict[str, Library]:
    """Those that are installed and can use the default device."""
    device, found = mf.device(), {"memferry": Library(_own_full, mf.to_host)}
    if torch := gpu_torch(device):
        found["PyTorch"] = Library(
            partial(torch.full, dtype=torch.uint8, device="cuda"),
            lambda array: array.cpu().numpy(),
            lambda: torch.cuda.stream(torch.cuda.Stream()),
        )
    if cupy := gpu_cupy(device):
        found["CuPy"] = Library(
            partial(cupy.full, dtype=np.uint8), cupy.asnumpy, partial(cupy.cuda.Stream, non_blocking=True)
        )
    if device.kind == "cuda" and (cuda := _numba()):
        found["Numba"] = Library(partial(_numba_full, cuda), lambda array: array.copy_to_host())
    if with_jax and device.kind == "cuda" and (jax := installed("jax")) and jax.default_backend() != "cpu":
        # JAX frees an array only when it has been computed.
        found["JAX"] = Library(
            lambda shape, value: jax.numpy.full(shape, value, np.uint8).block_until_ready(), np.asarray
        )
    return found
