cimport cython
from libc.stdint cimport int64_t

from memferry.parquet.kernels.records cimport BlockRecord, PageRecord
from memferry.parquet.pages cimport Page, PageIndex, Trail
from memferry.parquet.parcel cimport Parcel

cdef struct Shape:
    int physical_type
    int stored_width
    int value_level
    int slot_level

# Offsets from a wave's base.
cdef struct Tables:
    int64_t pages       # by column
    int64_t bounds      # where each column's pages start, and the last one's end
    int64_t snappy
    int64_t zipped
    int64_t arrays      # `zipped` again as nvCOMP takes it: an array for each field, with whole addresses
    int64_t end


@cython.final
cdef class Wave:
    cdef Parcel parcel
    cdef int64_t first_group
    cdef int64_t last_group
    cdef int64_t unpacked_bytes
    cdef int64_t scratch_bytes
    cdef int64_t zipped_bytes
    cdef int64_t largest_zipped_bytes
    cdef dict masks
    cdef int64_t page_count
    cdef int64_t column_count
    cdef int64_t snappy_count
    cdef int64_t zipped_count
    cdef PageRecord* _pages
    cdef BlockRecord* _snappy
    cdef BlockRecord* _zipped
    cdef int64_t* _column_pages
    cdef int64_t _columns

    cdef Tables tables(self) noexcept
    cdef int write_tables(self, int64_t base) except -1
    cdef PageRecord* _add_page(self, PageRecord* shared) noexcept
    cdef int64_t device_bytes(self) noexcept
    cdef int64_t _take_scratch(self, int64_t nbytes) noexcept
    cdef int64_t _unpack_later(self, int codec, int64_t source, Page* page, int group, int column) noexcept


@cython.final
cdef class Planner:
    cdef PageIndex _index
    cdef list _numbers
    cdef list _masks
    cdef list _columns
    cdef bint _has_nvcomp
    cdef int64_t _group
    cdef int64_t _group_start
    cdef int64_t _position
    cdef size_t _page
    cdef int64_t _pages_left

    cpdef Wave next_wave(self, int64_t upload_bytes, int64_t device_bytes)
    cdef Shape _shape(self, int64_t group, int64_t column) except *
    cdef str _obstacle_in(self, Trail* trail, Shape shape, int64_t budget_bytes)
    cdef int64_t _add_body(self, Wave wave, Trail* trail, Page* page, int column, int64_t* levels) except? -1
    cdef bint _add_chunk(self, Wave wave, PageRecord* shared, int64_t upload_bytes, int64_t device_bytes) except -1
    cdef int64_t _cost(self, Trail* trail, Page* page, Shape shape) noexcept

cdef int _larger_first(const void* left, const void* right) noexcept nogil
cdef void _write_blocks(char* target, BlockRecord* blocks, int64_t count) noexcept
cdef int64_t _nvcomp_scratch(int64_t nbytes, int64_t count) noexcept
cdef bint _is_packed(Page* page) noexcept
cdef int64_t _body_bytes(Page* page) noexcept
cdef int64_t _level_scratch(Page* page, Shape shape) noexcept
cdef int64_t _value_scratch(Page* page) noexcept
cdef bint _can_decode(Page* page, Shape shape, bint has_dictionary) noexcept
