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


@cython.final
cdef class Wave:
    cdef readonly Parcel parcel
    cdef readonly int64_t first_group
    cdef readonly int64_t last_group
    cdef readonly int64_t unpacked_bytes
    cdef readonly int64_t scratch_bytes
    cdef readonly dict masks
    cdef int64_t _zipped_bytes
    cdef object _pages
    cdef object _snappy
    cdef object _zipped
    cdef int64_t _page_count
    cdef int64_t _snappy_count
    cdef int64_t _zipped_count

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

    cdef Shape _shape(self, int64_t group, int64_t column) except *
    cdef str _obstacle_in(self, Trail* trail, Shape shape, int64_t budget_bytes)
    cdef int64_t _add_body(self, Wave wave, Trail* trail, Page* page, int column, int64_t* levels) except? -1
    cdef bint _add_chunk(self, Wave wave, PageRecord* shared, int64_t upload_bytes, int64_t device_bytes) except -1
    cdef int64_t _cost(self, Trail* trail, Page* page, Shape shape) noexcept

cdef void* _row(object table, int64_t index) noexcept
cdef bint _is_packed(Page* page) noexcept
cdef int64_t _body_bytes(Page* page) noexcept
cdef int64_t _level_scratch(Page* page, Shape shape) noexcept
cdef int64_t _value_scratch(Page* page) noexcept
cdef bint _can_decode(Page* page, Shape shape, bint has_dictionary) noexcept
