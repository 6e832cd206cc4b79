from memferry.arrays.array cimport Array
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device, Stream
from memferry.memory.buffer cimport Buffer
from memferry.memory.resource cimport Resource


cdef class Framework:
    cdef public bint wraps_late
    cdef public bint can_assign

    cpdef View read(self, object array)
    cpdef Stream current_stream(self, Device device)
    cpdef tuple result_strides(self, View source)
    cpdef int check(self, object dtype, Device device) except -1
    cpdef bint can_allocate_on(self, Stream stream) except -1
    cpdef object allocating_on(self, Stream stream)
    cpdef View allocate(self, tuple shape, tuple strides, object dtype, Stream stream)
    cdef View allocate_like(self, View model)
    cdef View allocate_host(self, tuple shape, tuple strides, object dtype, Resource resource)
    cpdef object wrap_device(self, View view)
    cpdef object wrap_host(self, object array)
    cpdef int hand_over(self, View view, Stream stream, bint first) except -1
    cpdef int secure(self, View view, bint written) except -1


cdef class OwnArrays(Framework):
    cpdef View read(self, object array)


cdef class NumPy(Framework):
    cpdef View read(self, object array)
    cpdef int check(self, object dtype, Device device) except -1
    cpdef object wrap_device(self, View view)


cdef View _allocate(tuple shape, tuple strides, object dtype, Resource resource, Stream stream)
cdef object numpy_of(View view)
