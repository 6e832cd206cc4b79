from memferry.backends.base cimport StreamRef
from memferry.memory.adaptors cimport Adaptor
from memferry.memory.pool cimport Pool
from memferry.memory.allocator cimport Block
from memferry.memory.resource cimport Resource

cdef enum:
    MOST_BINS = 64


cdef class Binning(Adaptor):
    cdef readonly tuple bins
    cdef list _pools
    cdef int _count
    cdef size_t _sizes[MOST_BINS]
    cdef void* _servers[MOST_BINS + 1]

    cdef int _bin_of(self, Block* block) noexcept nogil
    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil
