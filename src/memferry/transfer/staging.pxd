cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from memferry.backends.base cimport Backend
from memferry.backends.device cimport Device
from memferry.memory.pool cimport Pool
from memferry.memory.resource cimport Block
from memferry.memory.sources cimport PinnedMemory
from memferry.system.native cimport pthread_mutex_t

cdef enum:
    # Up to here a transfer is small: it has its own staging memory and streams, and never waits for bulk.
    SMALL_BYTES = 4194304

cdef struct Reservation:
    Block block
    bint bulk
    bint blockable
    uintptr_t event    # once retired: behind the last copy from the block
    Reservation* next


@cython.final
cdef class Staging:
    cdef readonly Pool small
    cdef readonly Pool bulk
    cdef Backend _backend
    cdef uint64_t _blockable_bytes[2]
    cdef Reservation* _oldest_retired
    cdef Reservation* _newest_retired
    cdef pthread_mutex_t _mutex

    cdef int reserve(self, size_t nbytes, bint bulk, bint blockable, Reservation** result) noexcept nogil
    cdef int _try(self, Reservation* reservation) noexcept nogil
    cdef void release(self, Reservation* reservation) noexcept nogil
    cdef int retire(self, Reservation* reservation, uintptr_t stream) noexcept nogil
    cdef void reap(self, bint thorough) noexcept nogil


cdef Pool _fixed_pool(Device device, size_t slab_bytes, int slabs)
cpdef Staging staging_for(Device device)
