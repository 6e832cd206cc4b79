cimport cython
from libc.stdint cimport int64_t

from memferry.arrays.view cimport View
from memferry.backends.device cimport Device, Event, Stream
from memferry.memory.buffer cimport Buffer
from memferry.parquet.pages cimport PageIndex
from memferry.parquet.waves cimport Planner, Wave


@cython.final
cdef class Pipeline:
    cdef PageIndex _index
    cdef Planner _planner
    cdef list _names
    cdef Device _device
    cdef object _slots
    cdef list _filling
    cdef list _uploads
    cdef Event _summed

    cdef int _fill_next(self) except -1
    cdef Buffer _host_memory(self, size_t nbytes)
    cdef int _upload(self, Buffer memory, int64_t base, View parcel, Stream stream) except -1
    cdef Stream _launch(self, Wave wave, int64_t columns, Event ready, bint places)
    cdef int _abandon(self, Stream home) except -1
