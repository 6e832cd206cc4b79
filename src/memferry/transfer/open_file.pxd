cimport cython
from posix.uio cimport iovec

cdef enum:
    # A failure is an errno, or this.
    ENDED_EARLY = -1
    # No smaller than a page or a disk block, so cached and direct access never meet in one.
    DIRECT_ALIGNMENT = 65536

cdef extern from "<fcntl.h>" nogil:
    enum:
        SYNC_FILE_RANGE_WRITE
    int fallocate(int descriptor, int mode, long offset, long nbytes)
    int sync_file_range(int descriptor, long offset, long nbytes, unsigned int flags)

# Python has these too, but not if it was built for an old glibc, as conda's and uv's are.
cdef extern from "<sys/uio.h>" nogil:
    enum:
        RWF_NOWAIT
    ssize_t preadv2(int descriptor, iovec* vectors, int count, long offset, int flags)


@cython.final
cdef class OpenFile:
    cdef readonly int descriptor
    cdef readonly int direct_descriptor
    cdef readonly str name

cdef int read_exactly(int descriptor, char* target, size_t nbytes, size_t offset) noexcept nogil
cdef int write_exactly(int descriptor, char* source, size_t nbytes, size_t offset) noexcept nogil
cdef int access(int descriptor, char* memory, size_t nbytes, size_t offset, bint reading) noexcept nogil
cdef int access_directly(int descriptor, int direct, char* memory, size_t nbytes, size_t offset, bint reading) noexcept nogil
cpdef int check_access(int failure, str name) except -1
