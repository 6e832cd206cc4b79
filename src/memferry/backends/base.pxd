from libc.stdint cimport uint32_t, uint64_t, uintptr_t

# Statuses. Any other value is a back end's own error code.
cdef enum:
    OK = 0
    NO_MEMORY = 2
    NOT_READY = 600
    AT_CAP = -1
    CAPTURING = -2
    FORKED = -3
    EXITING = -4
    NO_THREAD = -5
    UNSUPPORTED = -6
    RAISED = -7      # a user's function raised; see memory/hooks.py

# The most that `put` takes. CUDA sends up to 64 KiB inside the command itself and waits for nothing,
# but beyond this staging is quicker.
cdef enum:
    PUT_BYTES = 32768

cdef enum MemoryKind:
    HOST
    PINNED
    DEVICE

# The allocation or registration around an address. One copy cannot span two.
cdef struct Region:
    MemoryKind kind
    uintptr_t start
    size_t nbytes
    int ordinal

cdef struct StreamRef:
    uintptr_t handle
    uint64_t id        # handles are reused, ids are not
    bint durable       # if not, the handle is good only during the call that received it
    void* owner        # the Python object that keeps the handle valid, if any


cdef class Backend:
    cdef readonly int ordinal
    cdef readonly str model
    cdef readonly size_t total_bytes
    cdef readonly size_t largest_bytes
    cdef readonly size_t most_allocations
    cdef readonly bint host_visible
    cdef bint reads_pageable
    cdef readonly bint integrated
    cdef readonly bint opaque
    cdef readonly bint maps_staging
    cdef StreamRef quiet
    cdef StreamRef gathering
    cdef StreamRef fencing
    cdef void* _sibling

    cdef int allocate(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int free(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int allocate_managed(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int prefetch(self, uintptr_t address, size_t nbytes, bint to_host, uintptr_t stream) noexcept nogil
    cdef int measure_free(self, size_t* nbytes) noexcept nogil
    cdef int allocate_async(self, uintptr_t pool, size_t nbytes, uintptr_t stream, uintptr_t* address) noexcept nogil
    cdef int free_async(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int set_release_threshold(self, uintptr_t pool, uint64_t nbytes) noexcept nogil
    cdef int pin(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int unpin(self, uintptr_t address) noexcept nogil
    cdef int map_staging(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef Region locate(self, uintptr_t address) noexcept nogil

    cdef int create_stream(self, uintptr_t* stream) noexcept nogil
    cdef int destroy_stream(self, uintptr_t stream) noexcept nogil
    cdef int identify_stream(self, uintptr_t stream, uint64_t* id) noexcept nogil
    cdef int query_stream(self, uintptr_t stream) noexcept nogil
    cdef int synchronize(self, uintptr_t stream) noexcept nogil
    cdef bint is_capturing(self, uintptr_t stream) noexcept nogil
    cdef void poll(self) noexcept nogil

    cdef int copy(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int copy_many(self, uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count, uintptr_t stream) noexcept nogil
    cdef int copy_from_peer(self, uintptr_t dst, Backend peer, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int put(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int zero(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil

    cdef int create_event(self, uintptr_t* event) noexcept nogil
    cdef int destroy_event(self, uintptr_t event) noexcept nogil
    cdef int record(self, uintptr_t event, uintptr_t stream) noexcept nogil
    cdef int query_event(self, uintptr_t event) noexcept nogil
    cdef int wait_event(self, uintptr_t stream, uintptr_t event) noexcept nogil
    cdef int wait_device(self, uintptr_t stream, Backend device) noexcept nogil
    cdef int write_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
    cdef int wait_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil

    cdef int enlist(self, Backend sibling) except -1
    cdef StreamRef _own_stream(self) except *
    cdef int order(self, uintptr_t later, Backend source, uintptr_t earlier) noexcept nogil
    cdef int fence(self) noexcept nogil
    cdef int gather(self, StreamRef* carrier, StreamRef* stream) noexcept nogil
    cdef int check(self, int status, str action) except -1
