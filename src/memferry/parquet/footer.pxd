cimport cython
from libc.stdint cimport int64_t

from memferry.parquet.thrift cimport Cursor

# What the footer says of a column chunk.
cdef struct Chunk:
    int64_t start
    int64_t nbytes
    int64_t unpacked_bytes
    int64_t num_values
    int64_t null_count   # -1 if it is not given
    int codec
    int physical_type
    int shortest_bound_bytes   # of the least and greatest values in its statistics
    int repetition_levels      # the lengths of its histograms, or 0
    int definition_levels
    bint counts_string_bytes


@cython.final
cdef class Footer:
    cdef readonly bytes outline
    cdef readonly list group_rows
    cdef readonly Py_ssize_t leaf_count
    cdef Chunk* _chunks
    cdef int64_t _file_bytes
    cdef list _group_edges
    cdef int64_t _gap_in_outline

    cdef Chunk* chunk(self, Py_ssize_t group, Py_ssize_t leaf) except NULL
    cpdef str fault_in(self, Py_ssize_t group, Py_ssize_t leaf, bint repeated)
    cdef int _read_groups(self, Cursor* cursor) except -1
    cdef int _read_columns(self, Cursor* cursor, int64_t group_count) except -1

cdef int64_t _read_structs(Cursor* cursor, str what) except -1
cdef int _check_schema(Cursor* cursor) except -1
cdef void _read_chunk(Cursor* cursor, Chunk* chunk) noexcept nogil
cdef void _read_statistics(Cursor* cursor, Chunk* chunk) noexcept nogil
cdef void _read_size_statistics(Cursor* cursor, Chunk* chunk) noexcept nogil
cdef void _read_metadata(Cursor* cursor, Chunk* chunk) noexcept nogil
