from libc.stdint cimport int64_t

from memferry.backends.base cimport StreamRef
from memferry.memory.arenas cimport Arena, Arenas
from memferry.memory.ranges cimport Range, Search
from memferry.memory.allocator cimport Block
from memferry.memory.resource cimport Resource
from memferry.memory.slabs cimport Slab, SlabList


cdef class Pool(Resource):
    cdef size_t _max_bytes
    cdef size_t _max_idle_bytes
    cdef size_t _carved_bytes
    cdef size_t _promised_bytes
    cdef size_t slab_bytes
    cdef size_t _large_bytes
    cdef size_t _shared_slab_bytes
    cdef size_t _initial_bytes
    cdef Arenas _arenas
    cdef SlabList _busy
    cdef SlabList _idle
    cdef int _unlocked_callers
    cdef int _arena_limit

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil
    cdef int size_for(self, size_t* nbytes) noexcept nogil
    cdef size_t slab_size_for(self, size_t nbytes, size_t held_bytes) noexcept nogil
    cdef int size_class_of(self, size_t nbytes) noexcept nogil
    cdef int make_way(self, Arena* arena, size_t slab_bytes) noexcept nogil
    cdef bint _is_at_hand(self, Slab* slab, Arena* arena) noexcept nogil
    cdef void _step_out(self) noexcept nogil
    cdef void _step_in(self) noexcept nogil
    cdef Range* _find(self, Arena* arena, size_t nbytes, Search search) noexcept nogil
    cdef Range* _find_anywhere(self, Arena* arena, size_t nbytes) noexcept nogil
    cdef int _search(self, Arena* arena, size_t nbytes, StreamRef* stream, Range** found) noexcept nogil
    cdef int _grow(self, Arena* arena, size_t nbytes, StreamRef* stream, Range** found) noexcept nogil
    cdef int _add_slab(self, Arena* arena, size_t nbytes, int size_class, StreamRef* stream, Range** found) noexcept nogil
    cdef bint _may_fence(self) noexcept nogil
    cdef int _await_parked(self, int64_t patience_ns, bint interruptible=*) noexcept nogil
    cdef int _run_signal_handlers(self) noexcept
    cdef bint _holds_too_much(self) noexcept nogil
    cdef void _shed_parked(self) noexcept nogil
    cdef size_t _shed(self, bint everything, bint parked_too=*) noexcept nogil
    cdef bint _release(self, Slab* slab, bint parked_too=*) noexcept nogil
    cdef void _forget_streams(self) noexcept
