from memferry.arrays.view cimport View

cdef View _view_of_entry(object entry, object handle)
cdef object _start_of(object offsets, object nbytes, object data_bytes)
cdef tuple _packed_shape(list shape, int bits)
cdef int _check_coverage(object file, dict arrays, size_t data_start) except -1
