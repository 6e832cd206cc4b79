cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    TEXT_BYTES = 64
    BUFFERED_RECORDS = 1024

# These two are laid out as trace_format.py says.
cdef struct Record:
    uint32_t action
    uint32_t resource
    uint32_t thread
    uint32_t holder
    uint64_t time_ns
    uint64_t stream
    uint64_t address
    uint64_t nbytes
    uint64_t slab_address
    uint64_t slab_bytes
    uint64_t reserved_bytes

cdef struct TextRecord:
    uint32_t action
    uint32_t name
    char text[TEXT_BYTES]


@cython.final
cdef class TraceFile:
    cdef readonly str path
    cdef int _descriptor
    cdef int _errno
    cdef bint _begun
    cdef int64_t _started_ns
    cdef uint32_t _names
    cdef dict _holders
    cdef size_t _count
    cdef Record _records[BUFFERED_RECORDS]
    cdef void* _next
    cdef object __weakref__

    cdef void append(self, Record* record, bint urgent) noexcept nogil
    cdef uint32_t add_name(self, str name) except 0
    cdef uint32_t calling_holder(self) except 0
    cdef int report_failure(self) except -1
    cdef void _push(self, const void* record) noexcept nogil
    cdef void _begin(self) noexcept nogil
    cdef void _write(self) noexcept nogil
    cdef void _stop(self) noexcept nogil


cdef void _write_all() noexcept nogil
cdef void* _write_regularly(void* unused) noexcept nogil
