"""Any other array: DLPack, `__cuda_array_interface__`, NumPy's protocols or the buffer one."""

from typing import Any

import numpy as np

from memferry.arrays import dlpack
from memferry.arrays.frameworks.base import Framework
from memferry.arrays.view import View, describe, of_numpy
from memferry.backends import discovery

PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array__")


class Protocols(Framework):
    def read(self, array: Any) -> View:
        if isinstance(array, np.generic):  # whose DLPack has no dates or strings
            array = np.asarray(array)
        elif hasattr(array, "__dlpack__"):
            return read_dlpack(array)
        elif hasattr(array, "__cuda_array_interface__"):
            return _read_cuda_interface(array)
        view = of_numpy(np.asarray(memoryview(array) if isinstance(array, bytes) else array))
        view.readonly |= hasattr(array, "__array__")  # which may have made a copy
        return view


def read_dlpack(array: Any) -> View:
    device_type, index = array.__dlpack_device__()
    if device_type in (dlpack.CPU, dlpack.CUDA_HOST):
        return dlpack.read(_export(array))
    if device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise TypeError(f"an array on DLPack device type {int(device_type)} cannot be moved")
    device = discovery.device(index)
    stream = device.companion("imports")
    view = dlpack.read(_export(array, stream=stream.handle))
    view.device, view.stream = device, stream
    return view


def _export(array: Any, **options: int) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # the standard's way to find a producer older than version 1
        return array.__dlpack__(**options)


def _read_cuda_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr", ())):
        dtype = np.lib.format.descr_to_dtype(interface["descr"])
    address, readonly = interface["data"]
    strides = interface.get("strides")
    view = describe(
        address or 0, tuple(interface["shape"]), None if strides is None else tuple(strides), dtype, array
    )
    view.readonly = readonly
    owner = discovery.device_holding(view.address) if view.nbytes else None
    stream = (owner or discovery.device("cuda")).borrow(interface.get("stream") or 0, array, False)
    if owner is None:
        stream.synchronize()
    else:
        view.device, view.stream = owner, stream
    return view
