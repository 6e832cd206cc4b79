"""The device memory of a table that is being read."""

from typing import Any

import cython
from cython.cimports.memferry.arrays.array import array_over
from cython.cimports.memferry.arrays.frameworks import lookup

from memferry.arrays.array import Array
from memferry.backends.device import Device, Stream

LARGEST_OFFSET = 2**31 - 1  # of Arrow's ordinary strings and lists


def part_of(array: Array, start: int, shape: tuple[int, ...]) -> Array:
    """Elements of a dense array from `start` on, in any shape."""
    view = array.view
    return array_over(view.part(view.address + start * view.itemsize, shape, None, view.dtype))


class Results:
    """Allocates on a side stream, so that filling the arrays waits for none of the user's work."""

    device: Device
    stream: Stream

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream = device.companion("arrivals")

    def empty(self, count: int, dtype: Any) -> Array:
        return lookup.own_arrays.allocate((count,), None, dtype, self.stream).owner

    def hand_over(self, arrays: list[Array], consumer: Stream) -> None:
        """The arrays are complete."""
        for array in arrays:
            cython.cast(Array, array).view.buffer.hand_to(consumer)
