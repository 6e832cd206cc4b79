from memferry.transfer.cargo cimport Cargo

# With the pieces of arrays, 8 lanes read a cached file at 20 GB/s; with these, at 50.
cdef enum:
    FILE_PIECE_BYTES = 524288

cdef size_t chunk_bytes_for(Cargo cargo) noexcept nogil
cdef size_t ring_bytes_for(Cargo cargo) noexcept nogil
cdef size_t piece_bytes_for(Cargo cargo, size_t chunk_bytes) noexcept nogil
