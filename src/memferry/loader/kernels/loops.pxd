cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef struct Column:
    int64_t values, validity, kind, size, converts, fill, bias, fault

cdef struct Batch:
    int64_t runs, rows, offsets, total, values

cdef struct Target:
    int64_t kind, size, low, high, buckets

cdef union Bits:
    uint64_t whole
    double real
    float single

cdef uint64_t _load(int64_t address, int64_t index, int64_t size) noexcept nogil
cdef void _store(int64_t address, int64_t index, int64_t size, uint64_t bits) noexcept nogil
cdef int64_t _row_address(int64_t places, int64_t slabs, int64_t row, int64_t row_bytes) noexcept nogil
cdef void _copy(int64_t target, int64_t source, int64_t nbytes) noexcept nogil
cdef void _copy_rows(int64_t row, int64_t last, int64_t values, int64_t places, int64_t slabs, int64_t size) noexcept nogil
cdef double _real_of(uint64_t bits, int64_t size) noexcept nogil
cdef uint64_t _float_bits(double real, Target* target) noexcept nogil
cdef uint64_t _convert(uint64_t bits, Column* column, Target* target) noexcept nogil

cpdef void place_rows(
    int64_t first, int64_t last, int64_t places, int64_t rows, int64_t key, int64_t shift, int64_t limit,
    int64_t slab_rows
) noexcept
cpdef void place_cells(
    int64_t first, int64_t last, int64_t columns, int64_t width, int64_t rows, int64_t places, int64_t slabs,
    int64_t kind, int64_t size, int64_t low, int64_t high, int64_t buckets, int64_t converts
) noexcept
cpdef void place_lists(
    int64_t first, int64_t last, int64_t values, int64_t validity, int64_t offsets, int64_t offset_size,
    int64_t list_size, int64_t width, int64_t rows, int64_t places, int64_t slabs, int64_t size, int64_t pad
) noexcept
cpdef void number_runs(int64_t first, int64_t last, int64_t batches, int64_t offset_size) noexcept
cpdef void copy_runs(
    int64_t first, int64_t last, int64_t batches, int64_t offset_size, int64_t size, int64_t programs_each
) noexcept
