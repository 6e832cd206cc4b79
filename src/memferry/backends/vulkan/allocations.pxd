cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from memferry.backends.base cimport Region
from memferry.backends.vulkan.driver cimport Driver, Word
from memferry.system.native cimport pthread_mutex_t

cdef enum Purpose:
    FOR_DEVICE
    FOR_UPLOAD
    FOR_READ_BACK

cdef struct Allocation:
    Region region      # first, so that the tree's entry is the allocation
    Word buffer
    Word memory
    bint coherent
    size_t charged_bytes


@cython.final
cdef class Allocations:
    cdef Driver _driver
    cdef int _ordinal
    cdef uint32_t _types[3]
    cdef uint32_t _coherent_types
    cdef uint32_t _device_heap_types
    cdef uint64_t _most_count
    cdef size_t _atom_bytes
    cdef size_t _import_alignment
    cdef bint _has_budget
    cdef readonly size_t heap_bytes
    cdef readonly size_t largest_bytes
    cdef readonly uint64_t count
    cdef uint32_t imports
    cdef uint64_t _held_bytes
    cdef size_t _allowance_bytes
    cdef int64_t _measured_ns
    cdef void* _root
    cdef pthread_mutex_t _tree_mutex
    cdef pthread_mutex_t _mutex

    cdef int create(self, Purpose purpose, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int import_pages(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int _build(self, Allocation* allocation, uint32_t memory_type) noexcept nogil
    cdef int _build_over_pages(self, Allocation* allocation) noexcept nogil
    cdef int _create_buffer(self, Allocation* allocation, Word form, Word size_field) noexcept nogil
    cdef int _back(self, Allocation* allocation, uint32_t memory_type, size_t nbytes, Word extension) noexcept nogil
    cdef int _enrol(self, Allocation* allocation, int status) noexcept nogil
    cdef void _dismantle(self, Allocation* allocation) noexcept nogil
    cdef void _destroy_objects(self, Allocation* allocation) noexcept nogil
    cdef void destroy_all(self) noexcept nogil
    cdef void destroy(self, uintptr_t address) noexcept nogil
    cdef Allocation* find(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef Region locate(self, uintptr_t address) noexcept nogil
    cdef size_t free_bytes(self) noexcept nogil
    cdef size_t _measure(self) noexcept nogil
    cdef bint _fits(self, size_t nbytes) noexcept nogil
    cdef int exchange(self, Allocation* allocation, size_t offset, size_t nbytes, bint to_device) noexcept nogil


cdef Allocation* _new_allocation(Region region) noexcept nogil
