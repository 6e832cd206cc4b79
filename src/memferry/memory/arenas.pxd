cimport cython
from libc.stdint cimport uintptr_t

from memferry.backends.base cimport Backend, StreamRef
from memferry.memory.ranges cimport FreeList, Range, Search

# Small and large requests get slabs of their own, so that a small block cannot hold on to a large slab.
cdef enum:
    SMALL = 0
    LARGE = 1

cdef struct Arena:
    StreamRef stream
    FreeList recent[2]
    FreeList marked[2]     # freed before `event` was recorded
    uintptr_t event
    Arena* next


@cython.final
cdef class Arenas:
    cdef Backend backend
    cdef Arena* clean
    cdef Arena* parked
    cdef Arena* _latest
    cdef int count

    cdef Arena* _add(self, StreamRef stream) noexcept nogil
    cdef Arena* of(self, StreamRef* stream) noexcept nogil
    cdef Range* find(self, Arena* arena, size_t nbytes, int size_class, Search search) noexcept nogil
    cdef size_t free_bytes(self) noexcept nogil
    cdef size_t largest_gap(self) noexcept nogil
    cdef int _mark(self, Arena* arena) noexcept nogil
    cdef void _collect(self, Arena* arena) noexcept nogil
    cdef void settle(self, Arena* requester) noexcept nogil
    cdef void fence_parked(self) noexcept nogil
    cdef bint collect_parked(self) noexcept nogil
    cdef bint take_over(self, Arena* arena, StreamRef* stream) noexcept nogil
    cdef Arena* detach_empty(self) noexcept nogil
    cdef void discard(self, Arena* chain) noexcept
    cdef size_t recount(self) except? 0


cdef size_t bytes_in(Arena* arena) noexcept nogil
cdef bint _is_marked(Arena* arena) noexcept nogil
cdef void _move(FreeList* targets, FreeList* sources) noexcept nogil
