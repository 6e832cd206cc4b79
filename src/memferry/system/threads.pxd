from libc.stdint cimport int64_t

ctypedef void* (*ThreadMain)(void*) noexcept nogil

# How long a wait goes without the GIL before it looks for Ctrl-C.
cdef enum:
    PATIENCE_NS = 200_000_000

cdef int64_t now_ns() noexcept nogil
cdef void nap(int64_t duration_ns) noexcept nogil
cdef void back_off(int64_t idle_since_ns) noexcept nogil
cdef void doze(int64_t idle_since_ns) noexcept nogil
cdef bint holds_gil() noexcept nogil
cdef void* release_gil() noexcept nogil
cdef void restore_gil(void* state) noexcept nogil
cdef bint spawn(ThreadMain main, void* argument, const char* name) noexcept nogil
