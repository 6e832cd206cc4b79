"""New arrays on a device or in pinned memory."""

from collections.abc import Sequence
from typing import Any

import cython
from cython.cimports.cpython.number import PyNumber_Index
from cython.cimports.libc.string import memset
from cython.cimports.memferry.arrays.array import array_over
from cython.cimports.memferry.arrays.frameworks import lookup
from cython.cimports.memferry.arrays.view import describe, row_major_strides
from cython.cimports.memferry.backends import discovery
from cython.cimports.memferry.backends.base import PINNED
from cython.cimports.memferry.memory.registry import current

from memferry.arrays import dtypes
from memferry.arrays.frameworks.base import Framework, OwnArrays
from memferry.backends.device import Stream
from memferry.errors import OutOfMemory
from memferry.memory.buffer import Buffer, view_makers
from memferry.sizes import LARGEST

Shape = int | Sequence[int]

_native_dtypes = cython.declare(dict, {})


def empty(
    shape: Shape, dtype: Any, device: Any = None, *, framework: str | None = None, stream: Any = None
) -> Any:
    """A device array of undefined content, usable on `stream` (by default, the framework's current one)."""
    return _create(shape, dtype, device, framework, stream, False)


def zeros(
    shape: Shape, dtype: Any, device: Any = None, *, framework: str | None = None, stream: Any = None
) -> Any:
    """A device array with every byte 0, ready on `stream` (by default, the framework's current one)."""
    return _create(shape, dtype, device, framework, stream, True)


def pinned_empty(shape: Shape, dtype: Any, *, framework: str | None = None, device: Any = None) -> Any:
    """A host array of undefined content in pinned memory, which transfers use with no staging."""
    dtype = dtypes.resolve(dtype)
    sizes = _checked_shape(shape, dtype)
    maker = lookup.for_result(lookup.by_name(framework), None)
    resource = current(discovery.device(device), PINNED)
    return maker.finish(
        maker.allocate_host(sizes, row_major_strides(sizes, dtype.itemsize), dtype, resource).owner
    )


def _checked_shape(shape: Any, dtype: Any) -> tuple[int, ...]:
    if type(shape) is not tuple:
        shape = tuple(shape) if hasattr(shape, "__iter__") else (shape,)
    sizes = tuple([PyNumber_Index(size) for size in shape])
    nbytes = dtype.itemsize
    for size in sizes:
        if size < 0:
            raise ValueError(f"a shape cannot have a negative size: {sizes}")
        nbytes *= size or 1
    if nbytes >= LARGEST:
        raise OutOfMemory(f"an array of shape {sizes} and dtype {dtype} would take {nbytes:,} bytes")
    return sizes


def is_read_by_cpu(framework: Framework, stream: Stream) -> bool:
    """Whether a device result is a library's CPU array, whose users know nothing of our streams."""
    return stream.backend.host_visible and not isinstance(framework, OwnArrays)


def _native_dtype(dtype: Any) -> Any:
    """Resolving takes longer than allocating, so classes and names, which cannot change, are remembered."""
    is_constant = type(dtype) in (type, str)
    resolved = _native_dtypes.get(dtype) if is_constant else None
    if resolved is None:
        resolved = dtypes.native(dtypes.resolve(dtype))
        if is_constant:
            _native_dtypes[dtype] = resolved
    return resolved


def _create(shape: Any, dtype: Any, device: Any, framework: Any, stream: Any, cleared: bool) -> Any:
    dtype = _native_dtype(dtype)
    sizes = _checked_shape(shape, dtype)
    maker = lookup.for_result(lookup.by_name(framework), None)
    place = discovery.device_for(device, stream)
    consumer = maker.current_stream(place) if stream is None else place.as_stream(stream)
    home = consumer
    if is_read_by_cpu(maker, consumer) or not maker.can_allocate_on(consumer):
        home = place.companion("arrivals")
    strides = row_major_strides(sizes, dtype.itemsize)
    context = None if home is consumer else maker.allocating_on(home)
    if context is None:
        view = maker.allocate(sizes, strides, dtype, home)
    else:
        with context:
            view = maker.allocate(sizes, strides, dtype, home)
    if is_read_by_cpu(maker, consumer):
        home.synchronize()
        if cleared and view.nbytes:
            with cython.nogil:
                memset(cython.cast(cython.p_void, view.address), 0, view.nbytes)
    else:
        consumer.follow(home)
        if cleared and view.nbytes:
            status = consumer.backend.zero(view.address, view.nbytes, consumer.ref.handle)
            consumer.backend.check(status, "clear an array")
    maker.hand_over(view, consumer, True)
    return maker.finish(view.owner)


def _view_buffer(source: Buffer, dtype: Any, shape: Any) -> Any:
    buffer = cython.declare(Buffer, source)
    dtype = dtypes.resolve("uint8" if dtype is None else dtype)
    sizes = _checked_shape(buffer.block.nbytes // dtype.itemsize if shape is None else shape, dtype)
    view = describe(buffer.expose(), sizes, None, dtype, None)
    if view.nbytes > buffer.block.nbytes or (shape is None and view.nbytes < buffer.block.nbytes):
        raise ValueError(f"a buffer of {buffer.block.nbytes:,} bytes cannot be seen as {sizes} of {dtype}")
    view.attach(buffer)
    return view.as_numpy() if view.device is None else array_over(view)


view_makers.append(_view_buffer)
