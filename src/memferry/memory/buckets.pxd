from memferry.memory.arenas cimport Arena
from memferry.memory.pool cimport Pool
from memferry.memory.ranges cimport Range, Search
from memferry.memory.rounding cimport Rounding


cdef class BucketPool(Pool):
    cdef Rounding _rounding
    cdef readonly object rounding
    cdef public size_t reserve_bytes

    cdef int size_for(self, size_t* nbytes) noexcept nogil
    cdef size_t slab_size_for(self, size_t nbytes, size_t held_bytes) noexcept nogil
    cdef int make_way(self, Arena* arena, size_t slab_bytes) noexcept nogil
    cdef int _measure_host(self, size_t* free_bytes) noexcept
    cdef Range* _find(self, Arena* arena, size_t nbytes, Search search) noexcept nogil
    cdef Range* _find_anywhere(self, Arena* arena, size_t nbytes) noexcept nogil
