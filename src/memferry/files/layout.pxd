from memferry.arrays.view cimport View

cpdef tuple shapes_and_dtypes(dict arrays)
cpdef int check_shape(object shape, size_t itemsize) except -1
