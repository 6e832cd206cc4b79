from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device, Stream


cdef class CuPy(Framework):
    cdef object _cupy
    cdef object _cuda
    cdef object _unowned
    cdef object _pointer
    cdef object _ndarray

    cpdef View read(self, object array)
    cpdef Stream current_stream(self, Device device)
    cpdef int check(self, object dtype, Device device) except -1
    cpdef object wrap_device(self, View view)
