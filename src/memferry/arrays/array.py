"""memferry's own device array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.memferry.arrays import dlpack as capsules
from cython.cimports.memferry.arrays.view import of_numpy

from memferry.arrays.dlpack import CPU, CUDA
from memferry.arrays.view import View
from memferry.backends.device import Device, Stream

# Filled in by the frameworks: the streams that they have made current on a device.
stream_finders: list[Callable[[Device], list[Stream]]] = []
# Filled in by the transfers: an array's copy, on the host or else on its own device and stream.
copiers: list[Callable[[Array, bool], Any]] = []


def array_over(view: View) -> Array:
    """`view` has a buffer, and no owner: the two would keep each other alive."""
    array = cython.declare(Array, Array.__new__(Array))
    array.view = view
    return array


@cython.no_gc
@cython.freelist(64)
@cython.cclass
class Array:
    """An array in device memory, for moving and handing over. It has no arithmetic.

    PyTorch, CuPy, JAX and Numba take it with no copy, through DLPack or `__cuda_array_interface__`.
    Indexing with integers and slices gives views, which share the memory and keep it alive.
    """

    view: View

    def __init__(self) -> None:
        raise TypeError("make an Array with mf.to_device(), mf.empty() or mf.zeros()")

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self.view.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.view.dtype

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    @property
    def size(self) -> int:
        return math.prod(self.view.shape)

    @property
    def nbytes(self) -> int:
        return self.view.nbytes

    @property
    def device(self) -> Device:
        return self.view.buffer.resource.device

    @property
    def stream(self) -> Stream:
        """The stream on which the array is ready, and behind which its memory is reused."""
        return self.view.buffer.stream

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        return self.view.address

    def record_stream(self, stream: Any) -> None:
        """Say that `stream` uses the memory too, so that it is reused only after that stream has passed."""
        self.view.buffer.used_on(self.view.buffer.resource.device.as_stream(stream))

    def __bool__(self) -> bool:
        raise TypeError("an Array has no truth value; read it with mf.to_host()")

    def __len__(self) -> int:
        if not self.view.shape:
            raise TypeError("a 0-d array has no length")
        return self.view.shape[0]

    def __getitem__(self, index: Any) -> Array:
        parts = [_basic_index(part) for part in (index if isinstance(index, tuple) else (index,))]
        # NumPy does the arithmetic. With an ellipsis it always makes a view, and reads nothing.
        picked = of_numpy(self.view.as_numpy()[tuple(parts) if ... in parts else (*parts, ...)])
        address = picked.address if picked.nbytes else self.view.address
        return array_over(self.view.part(address, picked.shape, picked.strides, picked.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.device.kind != "cpu":
            raise TypeError(f"NumPy cannot read the memory of {self.device}; use mf.to_host()")
        self.stream.synchronize()
        return np.array(self.view.as_numpy(), dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.view.buffer.resource.backend.opaque:
            raise BufferError(
                f"DLPack cannot describe memory of {self.device}; see mf.to_host() and mf.vulkan.export()"
            )
        return (CPU, 0) if self.device.kind == "cpu" else (CUDA, self.device.index)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        versioned = max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) == (CPU, 0) and self.device.kind != "cpu":
            if copy is False:
                raise BufferError(f"an array on {self.device} cannot reach the host without a copy")
            return capsules.export(of_numpy(copiers[0](self, True)), CPU, 0, versioned, True)
        place = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != place:
            raise BufferError("an Array is exported on its own device or the host; use mf.to_device()")
        array = cython.declare(Array, copiers[0](self, False) if copy else self)
        capsule = capsules.export(array.view, place[0], place[1], versioned, array is not self)
        if place[0] == CPU:
            array.stream.synchronize()
        elif stream == -1:
            array.view.buffer.block.untracked = True
        else:
            known = {current.handle: current for current in self._current_streams()}
            array._lend_to(known.get(stream or 0) or self.device.borrow(stream or 0, None, False))
        return capsule

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.kind != "cuda":
            raise AttributeError(f"an array on {self.device} has no __cuda_array_interface__")
        if self.dtype.isbuiltin == 2:
            raise AttributeError(f"__cuda_array_interface__ has no type for {self.dtype}; use DLPack")
        # The consumer names no stream here, and some do not wait for ours.
        for current in self._current_streams():
            self._lend_to(current)
        return {
            "version": 3,
            "shape": self.view.shape,
            "strides": None if self.view.row_major else self.view.strides,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.view.address if self.view.nbytes else 0, False),
            "stream": self.stream.handle or 1,
        }

    def _current_streams(self) -> list[Stream]:
        return [stream for find in stream_finders for stream in find(self.device)] or [
            self.device.default_stream
        ]

    def _lend_to(self, consumer: Stream) -> int:
        if not consumer.backend.is_capturing(consumer.ref.handle):
            consumer.follow(self.view.buffer.stream)
        return self.view.buffer.used_on(consumer)


def _basic_index(part: Any) -> Any:
    if isinstance(part, slice):
        if part.step is not None and operator.index(part.step) < 0:
            raise ValueError("an Array cannot be sliced with a negative step")
        return part
    if part is None or part is ...:
        return part
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise TypeError(f"an Array is indexed with integers and slices, not {type(part).__name__}")
    return int(part)
