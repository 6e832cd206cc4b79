cimport cython
from libc.stdint cimport int64_t, uintptr_t

# Where a row group's bytes are: in an open file, or in memory at `base` plus their offset in the file.
cdef struct Origin:
    int descriptor
    uintptr_t base


@cython.final
cdef class Origins:
    cdef Origin* _origins
    cdef Py_ssize_t _first
    cdef list _kept

    cdef int read(self, Py_ssize_t group, void* target, size_t nbytes, int64_t offset) noexcept nogil
