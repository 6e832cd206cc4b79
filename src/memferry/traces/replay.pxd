cimport cython
from libc.stdint cimport uint32_t, uint64_t

from memferry.backends.base cimport StreamRef
from memferry.memory.allocator cimport Block
from memferry.memory.resource cimport Resource
from memferry.memory.sources cimport Source

cdef enum:
    MOST_STREAMS = 64

cdef struct Step:
    size_t nbytes      # 0 for a free
    uint32_t slot      # where the block is kept while it is live
    uint32_t stream

# A live block.
cdef struct Slot:
    Block block
    StreamRef* stream


cdef class VirtualMemory(Source):
    cdef readonly size_t capacity_bytes
    cdef uint64_t _held_bytes
    cdef uint64_t _issued_bytes

    cdef int obtain(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void surrender(self, Block* block, StreamRef* stream) noexcept nogil


@cython.final
cdef class Script:
    cdef readonly size_t peak_bytes
    cdef Step* steps
    cdef size_t length
    cdef size_t slot_count
    cdef list stream_ids


cdef size_t _run(Script script, Resource resource, Slot* slots, StreamRef** streams) except? 0
cdef bint _take_again(Resource resource, Slot* slot, int status) except -1
