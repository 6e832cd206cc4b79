cimport cython

from memferry.arrays.view cimport View


@cython.final
cdef class Extents:
    cdef list _lows
    cdef list _reaches

    cdef bint overlap(self, View view) except -1


cdef Extents extents_of(list views)
