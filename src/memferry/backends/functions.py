"""Kernels that are ready to run on one device, and that compiled code launches without the GIL."""

from collections.abc import Callable

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.memferry.backends.functions import MOST_ARGUMENTS, Grid

from memferry.backends.device import Stream


class Function:
    """Its arguments are 64-bit integers."""

    def queue(self, stream: Stream, grid: Grid, arguments: cython.pointer, count: int) -> int:
        """No axis of the grid is 0."""
        with cython.gil:
            raise NotImplementedError

    def launch(self, stream: Stream, grid: tuple[int, ...], arguments: tuple[int, ...]) -> None:
        values = cython.declare(int64_t[28])
        if len(arguments) > MOST_ARGUMENTS:
            raise ValueError(f"a kernel has at most {MOST_ARGUMENTS} arguments")
        for index in range(len(arguments)):
            values[index] = arguments[index]
        x, y, z = (*grid, 1, 1)[:3]
        if x and y and z:
            self.queue(stream, Grid(x, y, z), values, len(arguments))


class HostFunction(Function):
    """For a CPU device: `run` gets the grid and the arguments once the stream is idle."""

    def __init__(self, run: Callable[[tuple[int, ...], list[int]], object]) -> None:
        self._run = run

    def queue(self, stream: Stream, grid: Grid, arguments: cython.pointer, count: int) -> int:
        with cython.gil:
            return self._call(stream, grid, arguments, count)

    def _call(self, stream: Stream, grid: Grid, arguments: cython.pointer, count: int) -> int:
        stream.synchronize()
        self._run((grid.x, grid.y, grid.z), [arguments[index] for index in range(count)])
        return 0
