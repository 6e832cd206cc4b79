from memferry.transfer.cargo cimport Cargo

cdef size_t chunk_bytes_for(Cargo cargo) noexcept nogil
cdef size_t ring_bytes_for(Cargo cargo) noexcept nogil
cdef size_t piece_bytes_for(Cargo cargo, size_t chunk_bytes) noexcept nogil
