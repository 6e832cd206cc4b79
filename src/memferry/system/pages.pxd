from libc.stdint cimport uint64_t, uintptr_t

from memferry.system.lanes cimport Task

cdef enum:
    PAGE_BYTES = 4096
    HUGE_PAGE_BYTES = 2097152


cdef class _Toucher(Task):
    cdef char* start
    cdef size_t nbytes

    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil


cdef uintptr_t map_pages(size_t nbytes) noexcept nogil
cdef void unmap_pages(uintptr_t address, size_t nbytes) noexcept nogil
cdef void hide_from_children(uintptr_t address, size_t nbytes) noexcept nogil
cdef void touch_pages(uintptr_t address, size_t nbytes) noexcept nogil
