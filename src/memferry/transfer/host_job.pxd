from libc.stdint cimport uint64_t

from memferry.system.lanes cimport Task
from memferry.transfer.cargo cimport Cargo


cdef class HostJob(Task):
    cdef Cargo cargo

    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil
    cdef bint _work_a_while(self) noexcept nogil


cdef int run_on_host(Cargo cargo) except -1
