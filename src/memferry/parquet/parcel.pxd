from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from memferry.arrays.view cimport View
from memferry.parquet.origins cimport Origins
from memferry.parquet.pages cimport Page
from memferry.system.lanes cimport Task

ctypedef size_t (*Unzip)(void*, size_t, const void*, size_t) noexcept nogil
ctypedef unsigned long (*Checksum)(unsigned long, const void*, unsigned) noexcept nogil

# The way into a parcel of one page, of several that follow each other in the file, or of bytes in memory.
cdef struct Load:
    Page* page          # or NULL
    char* memory
    size_t target
    size_t nbytes       # there
    int group
    int column
    bint unzips
    int failure         # of reading, or one of the two below

cdef enum:
    WRONG_CRC = -100
    BAD_FRAME = -101


cdef class Parcel(Task):
    cdef Load* _loads
    cdef size_t _load_count
    cdef size_t nbytes
    cdef bint has_failed
    cdef char* memory
    cdef void* _origins
    cdef View view

    cdef void clear(self) noexcept nogil
    cdef int64_t _append(self, Load load, size_t aligned_at) noexcept nogil
    cdef int64_t add_bytes(self, char* memory, size_t nbytes) noexcept nogil
    cdef int64_t add_page(self, Page* page, int group, int column, bint unzips, bint is_aligned) noexcept nogil
    cdef bint _extends_last_load(self, Page* page, int group) noexcept nogil
    cdef void start(self, Origins origins) noexcept nogil
    cdef int raise_failure(self, list groups, list names) except -1
    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil
    cdef int _load_whole(self, Load* load) noexcept nogil
