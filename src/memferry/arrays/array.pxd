cimport cython

from memferry.arrays.view cimport View
from memferry.backends.device cimport Stream


@cython.final
cdef class Array:
    cdef View view
    cdef object __weakref__

    cdef int _lend_to(self, Stream consumer) except -1


cdef Array array_over(View view)
