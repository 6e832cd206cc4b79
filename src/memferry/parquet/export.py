"""The Arrow C device interface. pyarrow would read the offsets of an array that it was asked to describe."""

from types import SimpleNamespace
from typing import Any

import cython
import pyarrow as pa
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.arrays.dlpack import DEVICE_CPU, DEVICE_CUDA, PyCapsule_New, capsule_content
from cython.cimports.memferry.parquet.export import ArrowArray, ArrowDeviceArray
from cython.cimports.memferry.system import native


def device_array(column: Any, requested_schema: Any, options: dict[str, Any]) -> Any:
    """A capsule that keeps a column's memory. The data is complete, so it carries no event."""
    if unknown := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(f"unsupported keyword arguments: {unknown}")
    if requested_schema is not None and pa.types.is_struct(column.type):
        _check_request(requested_schema, len(column.children))
    if column.device.kind == "vulkan":
        raise BufferError(f"Arrow cannot describe memory of {column.device}; see mf.vulkan.export()")
    exported = cython.cast(cython.pointer[ArrowDeviceArray], _zeroed(1, cython.sizeof(ArrowDeviceArray)))
    capsule = PyCapsule_New(exported, "arrow_device_array", _destroy_capsule)
    # Arrow numbers these two kinds of device as DLPack does.
    on_cpu = column.device.kind == "cpu"
    exported.device_type = DEVICE_CPU if on_cpu else DEVICE_CUDA
    exported.device_id = -1 if on_cpu else column.device.index
    _fill(cython.address(exported.array), column)
    return capsule


def _check_request(schema: Any, field_count: int) -> None:
    """A request for other types of the same fields may go unheeded, but not one for other fields."""
    wanted = pa.field(SimpleNamespace(__arrow_c_schema__=lambda: schema)).type
    if pa.types.is_struct(wanted) and wanted.num_fields != field_count:
        raise ValueError(f"the requested schema has {wanted.num_fields} fields, and the data {field_count}")


def _zeroed(count: int, nbytes: int) -> cython.p_void:
    memory = calloc(count + 1, nbytes)
    if not memory:
        raise MemoryError
    return memory


def _fill(array: cython.pointer, column: Any) -> int:
    """However far this gets, the array can be released."""
    buffers = column.buffers
    array.private_data = cython.cast(cython.p_void, buffers)
    native.keep_object(array.private_data)
    array.release = _release
    array.length, array.null_count = column.length, column.null_count
    array.buffers = cython.cast(cython.pp_void, _zeroed(len(buffers), cython.sizeof(cython.p_void)))
    array.n_buffers = len(buffers)
    for index, buffer in enumerate(buffers):
        if buffer is not None:
            # The consumer names no stream, as with DLPack's -1: the memory's reuse must wait for them all.
            buffer.__dlpack__(stream=-1)
            array.buffers[index] = cython.cast(cython.p_void, cython.cast(uintptr_t, buffer.ptr))
    array.children = cython.cast(
        cython.pointer[cython.pointer[ArrowArray]],
        _zeroed(len(column.children), cython.sizeof(cython.p_void)),
    )
    for child in column.children:
        array.children[array.n_children] = cython.cast(
            cython.pointer[ArrowArray], _zeroed(1, cython.sizeof(ArrowArray))
        )
        array.n_children += 1
        _fill(array.children[array.n_children - 1], child)
    if column.dictionary is not None:
        array.dictionary = cython.cast(cython.pointer[ArrowArray], _zeroed(1, cython.sizeof(ArrowArray)))
        _fill(array.dictionary, column.dictionary)
    return 0


def _release(array: cython.pointer) -> None:
    """Consumers call this from any thread, and at exit."""
    for index in range(array.n_children):
        _discard(array.children[index])
    _discard(array.dictionary)
    free(array.children)
    free(array.buffers)
    array.release = cython.NULL
    if native.Py_IsInitialized():
        with cython.gil:
            native.drop_object(array.private_data)


def _discard(array: cython.pointer) -> None:
    """A consumer that moves an array elsewhere leaves it marked as released."""
    if array and array.release:
        array.release(array)
    free(array)


def _destroy_capsule(capsule: cython.pointer) -> None:
    _discard(cython.cast(cython.pointer[ArrowArray], capsule_content(capsule, "arrow_device_array")))
