from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device
from memferry.transfer.job cimport Job
from memferry.transfer.plan cimport Plan


cdef class Extent:
    cdef readonly size_t nbytes
    cdef readonly size_t low
    cdef readonly size_t high


cdef Py_ssize_t _plan_batch(Plan plan, list targets, list sources, Py_ssize_t first) except -1
cpdef tuple identity(View view)
