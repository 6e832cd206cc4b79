cdef bint is_shared() noexcept nogil
cdef bint is_all_pooled() noexcept nogil
