cimport cython
from libc.stdint cimport uintptr_t

from memferry.arrays.view cimport View


@cython.final
cdef class Extents:
    cdef list _lows
    cdef list _reaches
    cdef uintptr_t _low
    cdef uintptr_t _high

    cdef bint overlap(self, View view) except -1


cdef Extents extents_of(list views)
