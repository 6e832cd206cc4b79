from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t

# From Arrow's abi.h.
cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data

cdef struct ArrowDeviceArray:
    ArrowArray array
    int64_t device_id
    int32_t device_type
    void* sync_event
    int64_t reserved[3]

cdef void* _zeroed(size_t count, size_t nbytes) except NULL
cdef int _fill(ArrowArray* array, object column) except -1
cdef void _release(ArrowArray* array) noexcept nogil
cdef void _discard(ArrowArray* array) noexcept nogil
cdef void _destroy_capsule(PyObject* capsule) noexcept
