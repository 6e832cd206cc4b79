cimport cython
from libc.stdint cimport int64_t

from memferry.parquet.kernels.records cimport BlockRecord, PageRecord
from memferry.parquet.parcel cimport Parcel

# Offsets from a wave's base.
cdef struct Tables:
    int64_t pages       # by column
    int64_t bounds      # where each column's pages start, and the last one's end
    int64_t snappy
    int64_t zipped
    int64_t arrays      # `zipped` again as nvCOMP takes it: an array for each field, with whole addresses
    int64_t end

cdef struct Sizes:
    int64_t pages
    int64_t columns     # that have a page here
    int64_t snappy_blocks
    int64_t zipped_blocks
    int64_t zipped_bytes
    int64_t largest_zipped_bytes
    int64_t unpacked_bytes
    int64_t scratch_bytes


@cython.final
cdef class Wave:
    cdef Parcel parcel
    cdef Sizes sizes
    cdef int64_t most_pages
    cdef PageRecord* _pages
    cdef BlockRecord* _snappy
    cdef BlockRecord* _zipped
    cdef int64_t* _column_pages
    cdef int64_t _column_count

    cdef void clear(self) noexcept nogil
    cdef PageRecord* add_page(self, PageRecord* shared) noexcept nogil
    cdef int64_t add_block(self, BlockRecord block, bint is_snappy) noexcept nogil
    cdef int64_t take_scratch(self, int64_t nbytes) noexcept nogil
    cdef Tables tables(self) noexcept nogil
    cdef int64_t scratch_start(self) noexcept nogil
    cdef void write_tables(self, int64_t base) noexcept nogil

cdef int _larger_first(const void* left, const void* right) noexcept nogil
cdef void _write_blocks(char* target, BlockRecord* blocks, int64_t count) noexcept nogil
