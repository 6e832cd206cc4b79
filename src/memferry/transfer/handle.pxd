cimport cython

from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Stream
from memferry.transfer.job cimport Job


@cython.final
cdef class Transfer:
    cdef list _jobs
    cdef object _result
    cdef object _future
    cdef int _process
    cdef list _made
    cdef Framework _late_wrapper
    cdef bint _handed_over
    cdef object __weakref__

    cdef object _own_future(self)
    cdef int hand_over(self, Stream stream) except -1


cdef Transfer new_transfer(list jobs, object result, list made, Framework framework)
cpdef Transfer transfer_of(object future)
cdef bint hand_over(list made, Stream stream, bint first) except -1
cdef object finish_tree(object tree, Framework framework)
