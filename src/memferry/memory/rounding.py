"""The ways in which a `BucketPool` turns a request's size into a bucket's."""

import operator
from collections.abc import Callable

import cython
from cython.cimports.memferry.backends.base import OK, RAISED
from cython.cimports.memferry.system.native import leading_zeros, round_up

from memferry.memory import hooks
from memferry.sizes import LARGEST


class Rounding:
    def apply(self, nbytes: cython.pointer) -> int:
        return OK


class PageRounding(Rounding):
    """Multiples of a page and, above the large size, of that."""

    def __init__(self, page_bytes: int, large_bytes: int) -> None:
        self._page_bytes, self._large_bytes = page_bytes, large_bytes

    def apply(self, nbytes: cython.pointer) -> int:
        nbytes[0] = round_up(
            nbytes[0], self._large_bytes if nbytes[0] > self._large_bytes else self._page_bytes
        )
        return OK


class Power2Rounding(Rounding):
    """Powers of two up to the cut-off, and multiples of that above it."""

    def __init__(self, cutoff_bytes: int) -> None:
        self._cutoff_bytes = cutoff_bytes

    def apply(self, nbytes: cython.pointer) -> int:
        if nbytes[0] > self._cutoff_bytes:
            nbytes[0] = round_up(nbytes[0], self._cutoff_bytes)
        elif nbytes[0] > 1:
            nbytes[0] = min(
                cython.cast(cython.size_t, 1) << (64 - leading_zeros(nbytes[0] - 1)), self._cutoff_bytes
            )
        return OK


class FunctionRounding(Rounding):
    def __init__(self, function: Callable[[int], int]) -> None:
        self._function = function

    def apply(self, nbytes: cython.pointer) -> int:
        with cython.gil:
            return self._call(nbytes)

    def _call(self, nbytes: cython.pointer) -> int:
        try:
            rounded = operator.index(self._function(nbytes[0]))
            if rounded < nbytes[0]:
                raise ValueError(f"the rounding function turned {nbytes[0]:,} bytes into only {rounded:,}")
            nbytes[0] = min(rounded, LARGEST)
        except BaseException as error:
            hooks.keep(error)
            return RAISED
        return OK
