from libc.stdint cimport int64_t

from memferry.memory.adaptors cimport Adaptor

cdef struct Counts:
    int64_t net_bytes
    int64_t peak_bytes
    int64_t total_bytes
    int64_t buffers
    Counts* next


cdef class Statistics(Adaptor):
    cdef Counts* _open
    cdef dict _usage

    cdef void count_more(self, size_t nbytes, bint taken) noexcept nogil


cdef class Scope:
    cdef Statistics _statistics
    cdef readonly object name
    cdef Counts _counts
    cdef bint _entered

    cdef void _leave(self) noexcept
