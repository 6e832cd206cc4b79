from memferry.backends.base cimport StreamRef
from memferry.memory.adaptors cimport Adaptor
from memferry.memory.allocator cimport Block


cdef class Tracker(Adaptor):
    cdef dict _live

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef int _note(self, Block* block, StreamRef* stream) noexcept
