"""Whether an array overlaps any of many, in logarithmic time."""

from bisect import bisect_left
from itertools import accumulate

import cython

from memferry.arrays.view import View


def extents_of(views: list[View]) -> "Extents":
    view = cython.declare(View)
    bounds = []
    for view in views:
        if view.file is None:
            bounds.append((view.low, view.high))
    bounds.sort()
    extents = cython.declare(Extents, Extents.__new__(Extents))
    extents._lows = [low for low, _ in bounds]
    extents._reaches = list(accumulate([high for _, high in bounds], max))
    if bounds:
        extents._low, extents._high = extents._lows[0], extents._reaches[-1]
    return extents


@cython.no_gc
@cython.cclass
class Extents:
    _lows: list[int]
    _reaches: list[int]  # the highest end of the arrays up to each one
    # Around them all. Every job in flight is asked about each new array, and most lie elsewhere.
    _low: int
    _high: int

    def overlap(self, view: View) -> bool:
        if view.high <= self._low or self._high <= view.low:
            return False
        return self._reaches[bisect_left(self._lows, view.high) - 1] > view.low
