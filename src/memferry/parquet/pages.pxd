from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from memferry.parquet.footer cimport Chunk, Footer
from memferry.parquet.origins cimport Origins
from memferry.parquet.thrift cimport Cursor
from memferry.system.lanes cimport Task

# Parquet's numbers.
cdef enum:
    DATA_PAGE = 0
    DICTIONARY_PAGE = 2
    DATA_PAGE_V2 = 3
    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    DELTA_BINARY_PACKED = 5
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9
    UNCOMPRESSED = 0
    SNAPPY = 1
    ZSTD = 6

cdef struct Page:
    int64_t offset               # of what follows the header
    int32_t nbytes
    int32_t unpacked_bytes
    int32_t kind
    int32_t count
    int32_t encoding
    int32_t repetition           # in a V1 page, the levels' encodings; in a V2 page, their sizes
    int32_t definition
    int32_t level_bytes          # those at the start that are never compressed
    uint32_t crc
    bint has_crc
    bint is_compressed

# A column chunk, and the pages that were found in it.
cdef struct Trail:
    Chunk chunk
    Page* pages
    size_t page_count
    int64_t values_found
    bint is_broken
    int failure                  # of reading


cdef class PageIndex(Task):
    cdef readonly list groups
    cdef readonly dict images
    cdef readonly list batch_ends
    cdef readonly Py_ssize_t column_count
    cdef Trail* _trails
    cdef size_t _trail_count
    cdef size_t _last_piece
    cdef Origins _origins

    cdef Trail* trail(self, Py_ssize_t group, Py_ssize_t column) noexcept nogil
    cdef dict _remote_extents(self)
    cdef int _walk_all(self) except -1
    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil
    cdef void _walk(self, Trail* trail, Py_ssize_t group) noexcept nogil

cdef bint _append(Trail* trail, Page* page) noexcept nogil
cdef void _read_numbers(Cursor* cursor, int32_t* numbers) noexcept nogil
cdef bint _read_header(Cursor* cursor, Page* page, bint has_codec) noexcept nogil
