cimport cython

from memferry.arrays.view cimport View
from memferry.backends.device cimport Stream
from memferry.transfer.cargo cimport Cargo
from memferry.transfer.job cimport Job


@cython.final
cdef class Precedence:
    cdef list streams
    cdef list jobs

    cdef int add_stream(self, Stream stream) except -1
    cdef bint has(self, Stream stream) except -1
    cdef bint add_users_of(self, View view, bint unknown_too) except -1
    cdef int impose_on(self, Stream stream) except -1
    cdef bint is_over(self) except -1
    cdef int wait(self) except -1


@cython.final
cdef class Route:
    cdef Cargo cargo
    cdef Precedence before
    cdef bint host_waits

    cdef Stream _own_stream(self, Stream named, bint blocking)
    cdef bint finishes_on_cpu(self, bint blocking) except -1
    cdef bint put(self, Stream named) except -1
    cdef Job make_job(self, Stream named, bint blocking)


cdef Precedence new_precedence()
