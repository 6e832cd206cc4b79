from libc.stdint cimport uint32_t

from memferry.backends.base cimport StreamRef
from memferry.memory.adaptors cimport Adaptor
from memferry.memory.allocator cimport Block
from memferry.memory.trace_file cimport TraceFile

cdef extern from "<pythread.h>" nogil:
    unsigned long thread_id "PyThread_get_thread_native_id"()


cdef class Recorder(Adaptor):
    cdef readonly str path
    cdef TraceFile _file
    cdef uint32_t _name
    cdef size_t _recorded_reserved_bytes

    cdef int take(self, Block* block, StreamRef* stream) noexcept nogil
    cdef void give(self, Block* block, StreamRef* stream) noexcept nogil
    cdef int _find_holder(self, uint32_t* holder) noexcept
    cdef void _record(self, uint32_t action, Block* block, StreamRef* stream, uint32_t holder) noexcept nogil
    cdef void _record_release(self) noexcept nogil
