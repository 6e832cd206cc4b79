from libc.stdint cimport int64_t, uint8_t, uint64_t

cpdef uint64_t mix(uint64_t value) noexcept nogil
cdef int bits_for(uint64_t count) noexcept nogil
cdef uint64_t permute(uint64_t index, uint64_t count, int bits, uint64_t key) noexcept nogil
cpdef object permuted_into(int64_t count, uint64_t key, int64_t start, int64_t stop)
cpdef object spread_order(int64_t count, uint64_t key)
cpdef object hash_integers(const uint64_t[::1] values)
cpdef object hash_strings(const int64_t[::1] offsets, const uint8_t[::1] data)
