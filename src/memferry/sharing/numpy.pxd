from memferry.memory.allocator cimport Block
from memferry.memory.resource cimport Resource
from memferry.memory.sources cimport HostMemory

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil
    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator
    object PyDataMem_SetHandler(object)

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*)(void*) except -1, void*)

cdef enum:
    LINE_BYTES = 64
    SIZE_CLASSES = 64
    SPARES = 8
    ALL_SPARES = SIZE_CLASSES * SPARES

cdef extern from *:
    "static __thread int mf_allocating;"
    bint allocating "mf_allocating"

# It lies just before an array's data.
cdef struct Label:
    size_t nbytes
    Block* block       # NULL if the memory is from the C heap
    void* start        # and then, what malloc returned

cdef struct Hook:
    PyDataMem_Handler handler
    void* resource
    bint pinned
    bint anonymous     # the pages come from the kernel, which can clear them lazily

cdef void* _from_heap(size_t nbytes, bint cleared, bint has_gil) noexcept nogil
cdef int _raise(void* error) except -1
cdef bint _take_after_reclaiming(Resource resource, Block* block, int status) noexcept
cdef bint _recover(Hook* hook, Block* block, int status) noexcept nogil
cdef void _deallocate(Hook* hook, void* data, bint has_gil) noexcept nogil
cdef void* _allocate(Hook* hook, size_t nbytes, bint cleared, bint has_gil) noexcept nogil
cdef void* _malloc(void* hook, size_t nbytes) noexcept nogil
cdef void* _calloc(void* hook, size_t count, size_t itemsize) noexcept nogil
cdef void* _realloc(void* context, void* data, size_t nbytes) noexcept nogil
cdef void _free(void* hook, void* data, size_t nbytes) noexcept nogil
cdef void _destroy(object capsule) noexcept
cdef object _new_handler(Resource resource)
