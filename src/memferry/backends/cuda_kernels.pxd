cimport cython
from libc.stdint cimport uintptr_t

from memferry.backends.cuda cimport CudaBackend
from memferry.backends.device cimport Stream


@cython.final
cdef class Function:
    cdef uintptr_t _handle
    cdef unsigned _threads
    cdef unsigned _shared_bytes

    cpdef int launch(self, Stream stream, tuple grid, tuple arguments) except -1
