cimport cython
from libc.stdint cimport uintptr_t

from memferry.backends.base cimport Backend, MemoryKind, StreamRef
from memferry.backends.device cimport Device, Stream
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

ctypedef Py_buffer* BufferRequest

cdef class Buffer
cdef class Lease


cdef class Resource:
    cdef readonly Device device
    cdef readonly Resource upstream
    cdef MemoryKind memory_kind
    cdef Backend backend
    cdef bint pads
    cdef bint reclaims
    cdef Tally tally
    cdef pthread_mutex_t mutex
    cdef object __weakref__

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef Block slab_of(self, Block* block) noexcept nogil
    cdef size_t reserved_now(self) noexcept nogil
    cdef int _take_in_python(self, Block* block, StreamRef* stream) noexcept
    cdef void _give_in_python(self, Block* block, StreamRef* stream) noexcept
    cdef void await_users(self, Block* block, StreamRef* stream) noexcept nogil
    cdef int wrap(self, object upstream) except -1
    cdef int place(self, Device device, MemoryKind kind) except -1
    cdef void count_taken(self, size_t nbytes) noexcept nogil
    cdef void count_given(self, size_t nbytes) noexcept nogil
    cdef void count_reserved(self, size_t nbytes) noexcept nogil
    cdef void count_direct(self, size_t nbytes, bint taken) noexcept nogil
    cpdef size_t size_of(self, object size) except? 0
    cdef Buffer new_buffer(self, size_t nbytes, Stream stream)
    cdef int reclaim(self, int status) except -1
    cdef int _retry(self, Block* block, StreamRef* stream, int status) except -1


@cython.final
cdef class Buffer:
    cdef readonly Resource resource
    cdef readonly Stream stream
    cdef readonly bint closed
    cdef Block block
    cdef int _holds
    cdef list _other_streams

    cdef uintptr_t address(self) except? 0
    cdef uintptr_t expose(self) except? 0
    cdef int used_on(self, Stream stream) except -1
    cdef int hand_to(self, Stream stream) except -1
    cdef Lease lease(self)
    cdef int _let_go(self) except -1
    cdef int _release(self) except -1
    cdef int _postpone(self) except -1


@cython.final
cdef class Lease:
    cdef Buffer buffer


cdef int _release_postponed() except -1
