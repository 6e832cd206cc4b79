from memferry.arrays.view cimport View

cpdef int check_shape(object shape, size_t itemsize) except -1
