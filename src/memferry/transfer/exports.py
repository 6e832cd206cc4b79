"""The copies that a DLPack consumer may ask an `Array` for."""

from typing import Any

from memferry.arrays.array import Array, copiers
from memferry.transfer.api import to_device, to_host


def _copy_of(array: Array, on_host: bool) -> Any:
    return to_host(array) if on_host else to_device(array, stream=array.stream)


copiers.append(_copy_of)
