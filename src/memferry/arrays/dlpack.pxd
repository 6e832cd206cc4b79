from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from memferry.arrays.view cimport View

# The structures of dlpack.h, version 1, with the nested ones spelt out.
cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Managed:
    Tensor tensor
    void* context
    void (*deleter)(void*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(void*) noexcept nogil
    uint64_t flags
    Tensor tensor

ctypedef int (*Describer)(PyObject* array, Tensor* out) noexcept

cdef struct Exchange:
    uint32_t major
    uint32_t minor
    void* previous
    void* allocate
    void* export
    void* wrap
    Describer describe

cdef enum:
    DEVICE_CPU = 1
    DEVICE_CUDA = 2
    CODE_COMPLEX = 5

cdef extern from "Python.h":
    object PyCapsule_New(void*, const char*, void (*)(PyObject*) noexcept)
    bint capsule_is "PyCapsule_IsValid"(PyObject*, const char*)
    void* capsule_content "PyCapsule_GetPointer"(PyObject*, const char*)

cdef void _delete(void* managed, void* context) noexcept nogil
cdef void _delete_managed(void* managed) noexcept nogil
cdef void _delete_versioned(void* managed) noexcept nogil
cdef void _destroy_capsule(PyObject* capsule) noexcept
cdef object export(View view, int device_type, int device_id, bint versioned, bint is_copy)
cdef View view_of(Tensor* tensor, object owner)
cdef Describer describer_of(object kind) except? NULL
cpdef View read(object capsule)
