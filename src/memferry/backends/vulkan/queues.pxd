cimport cython
from libc.stdint cimport uint32_t, uint64_t

from memferry.backends.vulkan.allocations cimport Allocation, Allocations
from memferry.backends.vulkan.driver cimport Driver, Word

cdef enum:
    SLOTS = 64

cdef enum Action:
    # The device does these.
    COPY
    PUT            # a copy from the payload
    ZERO
    DISPATCH
    SIGNAL         # only raises the stream's semaphore
    # The host does these, once all before them is done.
    WRITE_FLAG
    FREE
    NOTHING        # a free that was taken back
    # And it holds the stream back for these.
    WAIT_FLAG
    WAIT_COUNTER
    WAIT_SEMAPHORE

cdef struct Piece:
    Allocation* dst
    Allocation* src
    size_t dst_offset
    size_t src_offset
    size_t nbytes

cdef struct Launch:
    Word pipeline
    Word layout
    Word descriptors
    uint32_t groups[3]

# A command buffer, with room in upload memory for one payload.
cdef struct Slot:
    Word commands
    size_t scratch_offset
    Slot* next

# One block of memory holds this, its pieces and its payload.
cdef struct Operation:
    Action action
    uint64_t ticket
    Word target
    uint64_t value
    Launch launch
    Piece* pieces
    size_t piece_count
    char* payload
    size_t payload_bytes
    size_t nbytes
    bint crosses_link
    Slot* slot
    Operation* next

cdef Operation* new_operation(Action action, size_t piece_count, const char* payload, size_t payload_bytes) noexcept nogil


@cython.final
cdef class Queue:
    cdef Driver _driver
    cdef Allocations _allocations
    cdef Word _handle
    cdef Word _pool
    cdef Allocation* _scratch
    cdef Slot _slots[SLOTS]
    cdef Slot* spare

    cdef void close(self) noexcept nogil
    cdef int submit(self, Operation* operation, Word semaphore) noexcept nogil
    cdef int _record(self, Operation* operation, Word commands) noexcept nogil
    cdef int _record_copies(self, Operation* operation, Word commands) noexcept nogil
    cdef void _record_dispatch(self, Operation* operation, Word commands) noexcept nogil
    cdef void _barrier(self, Word commands, uint32_t stage, Word form) noexcept nogil
    cdef int finish(self, Operation* operation) noexcept nogil
