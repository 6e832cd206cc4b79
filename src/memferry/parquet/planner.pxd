cimport cython
from libc.stdint cimport int64_t

from memferry.parquet.kernels.records cimport PageRecord
from memferry.parquet.pages cimport Page, PageIndex, Trail
from memferry.parquet.wave cimport Wave

cdef struct Shape:
    int physical_type
    int stored_width
    int value_level
    int slot_level

cdef struct Group:
    int64_t start
    int64_t rows
    int64_t batch_end    # a wave ends here at the latest, as other files must be opened
    Shape* shapes
    char* mask           # or NULL


@cython.final
cdef class Planner:
    cdef PageIndex index
    cdef readonly bint has_masks
    cdef bint has_nvcomp
    cdef bint has_snappy
    cdef bint has_zstd
    cdef int64_t upload_bytes
    cdef int64_t device_bytes
    cdef int64_t group
    cdef int64_t group_count
    cdef Group* _groups
    cdef list _kept
    cdef int* _columns
    cdef int64_t _column_count
    cdef int64_t _position
    cdef size_t _page

    cdef void* _keep(self, object array) except? NULL
    cdef str _obstacle_in(self, Trail* trail, Shape shape, int64_t budget_bytes)
    cdef int64_t _cost(self, Trail* trail, Page* page, Shape shape) noexcept nogil
    cdef int64_t choose(self, list columns) except -1
    cdef void rewind(self) noexcept nogil
    cdef void plan(self, Wave wave) noexcept nogil
    cdef bint _add_chunk(self, Wave wave, PageRecord* shared) noexcept nogil
    cdef bint _is_full(self, Wave wave, Page* page, int64_t cost) noexcept nogil
    cdef int64_t _add_body(self, Wave wave, Trail* trail, Page* page, int64_t* levels) noexcept nogil

cdef int64_t _nvcomp_scratch(int64_t nbytes, int64_t count) noexcept nogil
cdef bint _is_packed(Page* page) noexcept nogil
cdef int64_t _body_bytes(Page* page) noexcept nogil
cdef int64_t _level_scratch(Page* page, Shape shape) noexcept nogil
cdef int64_t _value_scratch(Page* page) noexcept nogil
cdef bint _can_decode(Page* page, Shape shape, bint has_dictionary) noexcept
