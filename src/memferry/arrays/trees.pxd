cimport cython

from memferry.arrays.view cimport View


@cython.final
cdef class Branch:
    cdef object node
    cdef list keys
    cdef list values
    cdef list children


cdef Branch _open(object node)
cdef object _flatten(object node, list views, int depth)
cdef object flatten(object tree, list views)
cdef int list_paths(object skeleton, tuple path, list paths) except -1
cdef object rebuild(object skeleton, object leaves)
cdef object _reassemble(Branch branch, list values)
cdef object _shallow_copy(object node)
cdef int align(object skeleton, object tree, list views) except -1
