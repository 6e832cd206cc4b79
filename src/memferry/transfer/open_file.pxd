cimport cython

# A failure is an errno, or this.
cdef enum:
    ENDED_EARLY = -1


@cython.final
cdef class OpenFile:
    cdef readonly int descriptor
    cdef readonly str name

cdef int read_exactly(int descriptor, char* target, size_t nbytes, size_t offset) noexcept nogil
cdef int write_exactly(int descriptor, char* source, size_t nbytes, size_t offset) noexcept nogil
cpdef int check_access(int failure, str name) except -1
