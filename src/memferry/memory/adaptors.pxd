from libc.stdint cimport uint64_t

from memferry.backends.base cimport StreamRef
from memferry.memory.allocator cimport Block
from memferry.memory.resource cimport Resource


cdef class Adaptor(Resource):
    cdef uint64_t _counting

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil
    cdef size_t reserved_now(self) noexcept nogil
    cdef void count(self, size_t nbytes, bint taken) noexcept nogil
    cdef void lock_counts(self) noexcept nogil
    cdef void unlock_counts(self) noexcept nogil
    cdef void count_more(self, size_t nbytes, bint taken) noexcept nogil


cdef class Limit(Adaptor):
    cdef readonly size_t max_bytes
    cdef uint64_t _claimed_bytes

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil


cdef class Aligned(Adaptor):
    cdef readonly size_t alignment

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil


cdef class OnFailure(Adaptor):
    cdef object _callback

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef int _recover(self, Block* block, StreamRef* stream, int status) noexcept
