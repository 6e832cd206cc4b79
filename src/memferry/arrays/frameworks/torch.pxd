from memferry.arrays.dlpack cimport Describer
from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device, Stream


cdef class Torch(Framework):
    cdef object _torch
    cdef object _raw_stream
    cdef dict _ours_by_handle
    cdef dict _theirs
    cdef dict _places
    cdef Describer _describe
    cdef tuple _plain_classes
    cdef object _from_numpy
    cdef object _empty_like
    cdef size_t _size_step

    cpdef View read(self, object array)
    cpdef Stream current_stream(self, Device device)
    cpdef int check(self, object dtype, Device device) except -1
    cpdef bint can_allocate_on(self, Stream stream) except -1
    cpdef object allocating_on(self, Stream stream)
    cpdef View allocate(self, tuple shape, tuple strides, object dtype, Stream stream)
    cdef View allocate_like(self, View model)
    cpdef object wrap_device(self, View view)
    cpdef object wrap_host(self, object array)
    cpdef int hand_over(self, View view, Stream stream, bint first) except -1
    cpdef int secure(self, View view, bint written) except -1
    cdef View _read_plain(self, object array)
    cdef View _read_any(self, object array)
    cdef object _their_stream(self, Stream stream)
