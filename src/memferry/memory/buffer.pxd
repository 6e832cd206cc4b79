cimport cython
from libc.stdint cimport uintptr_t

from memferry.backends.device cimport Stream
from memferry.memory.allocator cimport Allocator, Block

ctypedef Py_buffer* BufferRequest

cdef class Lease


@cython.final
cdef class Buffer:
    cdef readonly Allocator resource
    cdef readonly Stream stream
    cdef readonly bint closed
    cdef Block block
    cdef int _holds
    cdef list _other_streams

    cdef uintptr_t address(self) except? 0
    cdef uintptr_t expose(self) except? 0
    cdef int used_on(self, Stream stream) except -1
    cdef int hand_to(self, Stream stream) except -1
    cdef Lease lease(self)
    cdef int _let_go(self) except -1
    cdef int _release(self) except -1
    cdef int _postpone(self) except -1


@cython.final
cdef class Lease:
    cdef Buffer buffer


cdef int release_postponed() except -1
