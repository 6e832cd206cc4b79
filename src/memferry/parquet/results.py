"""The device memory of a table that is being read."""

from typing import Any

from memferry.arrays.array import Array
from memferry.arrays.create import empty
from memferry.arrays.frameworks.base import OwnArrays
from memferry.backends.device import Device, Stream

LARGEST_OFFSET = 2**31 - 1  # of Arrow's ordinary strings and lists

_own_arrays = OwnArrays()


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    """The first elements of a dense array, in another shape."""
    view = _own_arrays.read(array)
    result: Array = _own_arrays.wrap_device(view.part(view.address, shape, None, view.dtype))
    return result


class Results:
    """Allocates on a side stream, so that filling the arrays waits for none of the user's work."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream = device.companion("arrivals")

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        array: Array = empty(shape, dtype, self.device, stream=self.stream)
        return array

    def hand_over(self, arrays: list[Array], consumer: Stream) -> None:
        """The arrays are complete."""
        for array in arrays:
            _own_arrays.hand_over(_own_arrays.read(array), consumer, True)
