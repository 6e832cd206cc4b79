"""DLPack capsules, written and read."""

from functools import cache
from typing import Any

import cython
from cython.cimports.cpython.object import PyObject
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.arrays.dlpack import (
    DEVICE_CPU,
    DEVICE_CUDA,
    Describer,
    Exchange,
    Managed,
    PyCapsule_New,
    Tensor,
    Versioned,
    capsule_content,
    capsule_is,
)
from cython.cimports.memferry.arrays.view import describe
from cython.cimports.memferry.system import native

from memferry.arrays import dtypes
from memferry.arrays.view import View

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = DEVICE_CPU, DEVICE_CUDA, 3, 13
READ_ONLY_FLAG, IS_COPIED_FLAG = 1, 2

_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8S, start=7)},
}
_CODES = {name: code for code, name in _NAMES.items()}
_dtypes = cython.declare(dict, {})


@cache
def code_of(dtype: Any) -> tuple[int, int] | None:
    """DLPack's type code and width, if it has the type."""
    return _CODES.get(dtype.name) if dtype.isnative else None


def _delete(managed: cython.p_void, context: cython.p_void) -> None:
    """Consumers call this from any thread, and at exit."""
    free(managed)
    if native.Py_IsInitialized():
        with cython.gil:
            native.drop_object(context)


def _delete_managed(managed: cython.p_void) -> None:
    _delete(managed, cython.cast(cython.pointer[Managed], managed).context)


def _delete_versioned(managed: cython.p_void) -> None:
    _delete(managed, cython.cast(cython.pointer[Versioned], managed).context)


def _destroy_capsule(capsule: cython.pointer) -> None:
    """A consumer renames the capsule that it takes over."""
    if capsule_is(capsule, "dltensor"):
        _delete_managed(capsule_content(capsule, "dltensor"))
    elif capsule_is(capsule, "dltensor_versioned"):
        _delete_versioned(capsule_content(capsule, "dltensor_versioned"))


def export(view: View, device_type: int, device_id: int, versioned: bool, is_copy: bool) -> Any:
    """A capsule that keeps `view` alive."""
    code = code_of(view.dtype)
    if code is None:
        raise BufferError(f"DLPack has no type for {view.dtype}")
    tensor = cython.declare(Tensor)
    tensor.data = cython.cast(cython.p_void, view.address if view.nbytes else 0)
    tensor.device_type, tensor.device_id = device_type, device_id
    tensor.code, tensor.bits = code
    tensor.lanes, tensor.byte_offset = 1, 0
    tensor.ndim = len(view.shape)
    # The shape and the strides follow the structure, in the same allocation.
    block = calloc(1, cython.sizeof(Versioned) + 2 * tensor.ndim * cython.sizeof(int64_t))
    if not block:
        raise MemoryError
    new = cython.cast(cython.pointer[Versioned], block)
    tensor.shape = cython.cast(cython.pointer[int64_t], new + 1)
    tensor.strides = tensor.shape + tensor.ndim
    for axis in range(tensor.ndim):
        tensor.shape[axis] = view.shape[axis]
        tensor.strides[axis] = view.strides[axis] // view.itemsize
    context = cython.cast(cython.p_void, view)
    native.keep_object(context)
    if versioned:
        new[0] = Versioned(1, 1, context, _delete_versioned, IS_COPIED_FLAG if is_copy else 0, tensor)
        return PyCapsule_New(block, "dltensor_versioned", _destroy_capsule)
    cython.cast(cython.pointer[Managed], block)[0] = Managed(tensor, context, _delete_managed)
    return PyCapsule_New(block, "dltensor", _destroy_capsule)


def read(capsule: Any) -> View:
    """A view that keeps the capsule unconsumed, so that dropping it calls the producer's deleter."""
    handle = cython.cast(cython.pointer[PyObject], capsule)
    tensor = cython.declare(Tensor)
    readonly = False
    if capsule_is(handle, "dltensor"):
        tensor = cython.cast(cython.pointer[Managed], capsule_content(handle, "dltensor")).tensor
    elif capsule_is(handle, "dltensor_versioned"):
        managed = cython.cast(cython.pointer[Versioned], capsule_content(handle, "dltensor_versioned"))
        if managed.major != 1:
            raise BufferError(f"DLPack version {managed.major} is not supported")
        tensor = managed.tensor
        readonly = bool(managed.flags & (READ_ONLY_FLAG | IS_COPIED_FLAG))  # nobody would see a copy change
    else:
        raise BufferError("__dlpack__ did not return an unused DLPack capsule")
    view = view_of(cython.address(tensor), capsule)
    if view is None:
        raise TypeError(
            f"DLPack type {tensor.code} of {tensor.bits} bits in {tensor.lanes} lanes is not supported"
        )
    view.readonly = readonly
    return view


def view_of(tensor: cython.pointer, owner: object) -> View | None:
    """None if the type is not one that we know."""
    key = cython.declare(object, tensor.code << 8 | tensor.bits)
    dtype = _dtypes.get(key)
    if dtype is None and (tensor.code, tensor.bits) in _NAMES:
        dtype = _dtypes[key] = dtypes.by_name(_NAMES[tensor.code, tensor.bits])
    if dtype is None or tensor.lanes != 1:
        return None
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    strides = None
    if tensor.strides:
        strides = tuple([tensor.strides[axis] * (tensor.bits // 8) for axis in range(tensor.ndim)])
    return describe(cython.cast(uintptr_t, tensor.data) + tensor.byte_offset, shape, strides, dtype, owner)


def describer_of(kind: type) -> Describer:
    """The C function with which a library describes its arrays in place, or NULL if it has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    handle = cython.cast(cython.pointer[PyObject], capsule)
    if not capsule_is(handle, "dlpack_exchange_api"):
        return cython.NULL
    exchange = cython.cast(cython.pointer[Exchange], capsule_content(handle, "dlpack_exchange_api"))
    return exchange.describe if exchange.major == 1 else cython.NULL
