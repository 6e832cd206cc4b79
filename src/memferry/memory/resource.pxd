from memferry.backends.base cimport MemoryKind, StreamRef
from memferry.backends.device cimport Device, Stream
from memferry.memory.allocator cimport Allocator, Block
from memferry.memory.buffer cimport Buffer


cdef class Resource(Allocator):
    cdef bint placed
    cdef bint _calls_hooks
    cdef object __weakref__

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef int _take_in_python(self, Block* block, StreamRef* stream) noexcept
    cdef void _give_in_python(self, Block* block, StreamRef* stream) noexcept
    cdef int wrap(self, object upstream) except -1
    cdef int check_placed(self) except -1
    cdef int place(self, Device device, MemoryKind kind) except -1
    cpdef size_t size_of(self, object size) except? 0
    cdef Buffer new_buffer(self, size_t nbytes, Stream stream)
    cdef int reclaim(self, int status) except -1
    cdef int _retry(self, Block* block, StreamRef* stream, int status) except -1
