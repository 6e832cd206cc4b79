cdef class Rounding:
    cdef int apply(self, size_t* nbytes) noexcept nogil


cdef class PageRounding(Rounding):
    cdef size_t _page_bytes
    cdef size_t _large_bytes

    cdef int apply(self, size_t* nbytes) noexcept nogil


cdef class Power2Rounding(Rounding):
    cdef size_t _cutoff_bytes

    cdef int apply(self, size_t* nbytes) noexcept nogil


cdef class FunctionRounding(Rounding):
    cdef object _function

    cdef int apply(self, size_t* nbytes) noexcept nogil
    cdef int _call(self, size_t* nbytes) noexcept
