cimport cython

from memferry.arrays.array cimport Array
from memferry.backends.device cimport Device, Stream


@cython.final
cdef class Results:
    cdef readonly Device device
    cdef readonly Stream stream

    cpdef Array empty(self, size_t count, object dtype)

cpdef Array part_of(Array array, size_t start, tuple shape)
