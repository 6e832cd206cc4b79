from libc.stdint cimport int64_t

from memferry.backends.device cimport Stream

cdef enum:
    MOST_ARGUMENTS = 28

cdef struct Grid:
    unsigned x
    unsigned y
    unsigned z


cdef class Function:
    cdef int queue(self, Stream stream, Grid grid, int64_t* arguments, int count) except -1 nogil


cdef class HostFunction(Function):
    cdef object _run

    cdef int queue(self, Stream stream, Grid grid, int64_t* arguments, int count) except -1 nogil
    cdef int _call(self, Stream stream, Grid grid, int64_t* arguments, int count) except -1
