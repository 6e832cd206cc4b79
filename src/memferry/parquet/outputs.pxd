cimport cython
from libc.stdint cimport int64_t

from memferry.arrays.array cimport Array
from memferry.parquet.kernels.records cimport ColumnRecord
from memferry.parquet.results cimport Results


@cython.final
cdef class Output:
    cdef object _stored
    cdef Results _results
    cdef Array _data
    cdef Array _slot_validity
    cdef Array _offsets
    cdef Array _list_validity
    cdef ColumnRecord _record

    cdef Array _bitmap(self, int64_t count)

cdef ColumnRecord* _row(object records, Py_ssize_t index) noexcept
cdef int64_t _address(Array array) noexcept
cdef Array _first(Array array, int64_t count)
cdef Array _validity(Array bitmap, int64_t count, int64_t null_count)
