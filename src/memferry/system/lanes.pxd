from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef class Task:
    cdef uint64_t cursor
    cdef uint32_t _lanes_inside
    cdef bint _posted
    cdef void* _previous
    cdef void* _next

    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil
    cdef int64_t _claim(self) noexcept nogil
    cdef bint lend_a_hand(self) noexcept nogil
    cdef void complete(self) noexcept nogil
    cdef bint post(self, bint urgent) noexcept nogil
    cdef void withdraw(self) noexcept nogil


cdef void _wake(int count) noexcept nogil
cdef bint _run_one() noexcept nogil
cdef void _rest(int64_t idle_since_ns) noexcept nogil
cdef void* _lane_main(void* unused) noexcept nogil
