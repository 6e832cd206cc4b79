"""New arrays on a device or in pinned memory."""

import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import cython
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
    sizes = tuple([operator.index(size) for size in (shape if hasattr(shape, "__iter__") else (shape,))])
    if sizes and min(sizes) < 0:
        raise ValueError(f"a shape cannot have a negative size: {sizes}")
    if (nbytes := math.prod([size or 1 for size in sizes]) * dtype.itemsize) >= LARGEST:
        raise OutOfMemory(f"an array of shape {sizes} and dtype {dtype} would take {nbytes:,} bytes")
    return sizes


def is_read_by_cpu(framework: Framework, stream: Stream) -> bool:
    """Whether a device result is a library's CPU array, whose users know nothing of our streams."""
    return stream.backend.host_visible and not isinstance(framework, OwnArrays)


def _create(shape: Any, dtype: Any, device: Any, framework: Any, stream: Any, cleared: bool) -> Any:
    dtype = dtypes.native(dtypes.resolve(dtype))
    sizes = _checked_shape(shape, dtype)
    maker = lookup.for_result(lookup.by_name(framework), None)
    place = discovery.device_for(device, stream)
    consumer = maker.current_stream(place) if stream is None else place.as_stream(stream)
    home = consumer
    if is_read_by_cpu(maker, consumer) or not maker.can_allocate_on(consumer):
        home = place.companion("arrivals")
    with (home is not consumer and maker.allocating_on(home)) or nullcontext():
        view = maker.allocate(sizes, row_major_strides(sizes, dtype.itemsize), dtype, home)
    filler = home if is_read_by_cpu(maker, consumer) else consumer
    filler.follow(home)
    if cleared and view.nbytes:
        filler.backend.check(
            filler.backend.zero(view.address, view.nbytes, filler.ref.handle), "clear an array"
        )
    if filler is not consumer:
        filler.synchronize()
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
