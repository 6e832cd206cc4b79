from libc.stdint cimport int64_t, uintptr_t

from memferry.backends.cuda cimport CudaBackend
from memferry.backends.device cimport Stream
from memferry.backends.functions cimport Function, Grid


cdef class CudaFunction(Function):
    cdef uintptr_t _handle
    cdef unsigned _threads
    cdef unsigned _shared_bytes

    cdef int queue(self, Stream stream, Grid grid, int64_t* arguments, int count) except -1 nogil
