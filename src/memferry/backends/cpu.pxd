from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from memferry.backends.base cimport Backend, Region
from memferry.backends.cpu_queue cimport Queue
from memferry.backends.marks cimport Mark, MarkingBackend

cdef void _lock_regions() noexcept nogil
cdef void _unlock_regions() noexcept nogil
cdef int _remember(Region region) noexcept nogil
cdef Region _look_up(uintptr_t address, bint forget) noexcept nogil
cdef bint _is_reachable(uintptr_t address, size_t nbytes) noexcept nogil


cdef class CpuBackend(MarkingBackend):
    cdef Queue* _default
    cdef uint64_t _held_bytes

    cdef Queue* _queue(self, uintptr_t stream) noexcept nogil
    cdef int allocate(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int free(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int allocate_managed(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int prefetch(self, uintptr_t address, size_t nbytes, bint to_host, uintptr_t stream) noexcept nogil
    cdef int measure_free(self, size_t* nbytes) noexcept nogil
    cdef int allocate_async(self, uintptr_t pool, size_t nbytes, uintptr_t stream, uintptr_t* address) noexcept nogil
    cdef int free_async(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int pin(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int unpin(self, uintptr_t address) noexcept nogil
    cdef Region locate(self, uintptr_t address) noexcept nogil
    cdef int create_stream(self, uintptr_t* stream) noexcept nogil
    cdef int destroy_stream(self, uintptr_t stream) noexcept nogil
    cdef int identify_stream(self, uintptr_t stream, uint64_t* id) noexcept nogil
    cdef int copy(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int put(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int zero(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef Mark mark(self, uintptr_t stream) noexcept nogil
    cdef int query_mark(self, Mark mark) noexcept nogil
    cdef int wait_mark(self, uintptr_t stream, Mark mark) noexcept nogil
    cdef int record(self, uintptr_t event, uintptr_t stream) noexcept nogil
    cdef int wait_device(self, uintptr_t stream, Backend device) noexcept nogil
    cdef int write_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
    cdef int wait_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
