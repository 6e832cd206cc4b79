from libc.stdint cimport uintptr_t

from memferry.backends.base cimport Backend, MemoryKind, StreamRef
from memferry.backends.device cimport Device
from memferry.system.native cimport pthread_mutex_t

cdef enum:
    ALIGNMENT = 256

cdef struct Block:
    uintptr_t address
    size_t nbytes
    void* token        # the resource's own note
    bint untracked     # streams that we do not know may be using it

cdef struct Tally:
    size_t used_bytes
    size_t peak_bytes
    size_t reserved_bytes
    size_t peak_reserved_bytes
    size_t live_buffers
    size_t total_buffers


cdef class Allocator:
    cdef readonly Device device
    # Here the garbage collector cannot see it, and so never clears it before we have returned our memory.
    cdef readonly Allocator upstream
    cdef bint pads
    cdef bint reclaims
    cdef MemoryKind memory_kind
    cdef Backend backend
    cdef Tally tally
    cdef pthread_mutex_t mutex

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil
    cdef size_t reserved_now(self) noexcept nogil
    cdef void await_users(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void count_taken(self, size_t nbytes) noexcept nogil
    cdef void count_given(self, size_t nbytes) noexcept nogil
    cdef void count_reserved(self, size_t nbytes) noexcept nogil
    cdef void count_direct(self, size_t nbytes, bint taken) noexcept nogil
