cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from memferry.arrays.view cimport View
from memferry.backends.base cimport Backend, Region
from memferry.backends.device cimport Device
from memferry.transfer.extents cimport Extents
from memferry.transfer.open_file cimport OpenFile
from memferry.transfer.segments cimport Segment

cdef enum Direction:
    UP
    DOWN
    ACROSS

# A stretch of the byte stream that lies together on the device.
cdef struct Span:
    size_t offset
    size_t nbytes
    uintptr_t device
    uintptr_t other    # the far end, if it is not staged


@cython.final
cdef class Cargo:
    cdef Device device
    cdef Backend _backend
    cdef Backend _peer
    cdef Direction direction
    cdef bint staged
    cdef bint in_place
    cdef size_t nbytes
    cdef list pairs
    cdef dict file_names
    cdef OpenFile direct_file
    cdef object progress
    cdef size_t _payload_bytes
    cdef size_t _reported_bytes
    cdef uint64_t _file_failure
    cdef Extents _targets
    cdef Span* _spans
    cdef Segment* _segments
    cdef size_t _span_count
    cdef size_t _segment_count
    cdef size_t _next_span

    cdef int move_in_place(self) except -1
    cdef int pack(self) except -1
    cdef int _mirror(self, View near, View far) except -1
    cdef bint _extends_last_span(self, View previous, View near, Region* region) except -1
    cdef size_t _segment_at(self, size_t offset) noexcept nogil
    cdef void move(self, size_t start, size_t nbytes, char* staged, bint past_cache) noexcept nogil
    cdef int report(self, size_t moved_bytes) except -1
    cdef int check_files(self) except -1
    cdef void touch(self, size_t offset) noexcept nogil
    cdef int queue(self, size_t start, size_t nbytes, char* staged, uintptr_t stream) noexcept nogil
    cdef int _copy(self, uintptr_t* nears, uintptr_t* fars, size_t* sizes, size_t count, uintptr_t stream) noexcept nogil
    cdef bint writes_to(self, View view) except -1


cdef Cargo new_cargo(Device device, Direction direction, bint staged, Backend peer)
cdef void _start_writeback(int descriptor, size_t low, size_t high) noexcept nogil
