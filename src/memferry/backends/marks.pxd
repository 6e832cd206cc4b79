from libc.stdint cimport uint64_t, uintptr_t

from memferry.backends.base cimport Backend

# A point in a stream. All zeros is one that has been passed.
cdef struct Mark:
    uintptr_t stream
    uint64_t ticket


cdef class MarkingBackend(Backend):
    cdef Mark mark(self, uintptr_t stream) noexcept nogil
    cdef int query_mark(self, Mark mark) noexcept nogil
    cdef int wait_mark(self, uintptr_t stream, Mark mark) noexcept nogil

    cdef int query_stream(self, uintptr_t stream) noexcept nogil
    cdef int synchronize(self, uintptr_t stream) noexcept nogil
    cdef int create_event(self, uintptr_t* event) noexcept nogil
    cdef int destroy_event(self, uintptr_t event) noexcept nogil
    cdef int record(self, uintptr_t event, uintptr_t stream) noexcept nogil
    cdef int query_event(self, uintptr_t event) noexcept nogil
    cdef int wait_event(self, uintptr_t stream, uintptr_t event) noexcept nogil
