cimport cython
from libc.stdint cimport int64_t

from memferry.backends.base cimport Backend
from memferry.backends.device cimport Event, Stream
from memferry.backends.functions cimport Function
from memferry.memory.buffer cimport Buffer
from memferry.parquet.origins cimport Origins
from memferry.parquet.parcel cimport Parcel
from memferry.parquet.planner cimport Planner
from memferry.parquet.wave cimport Wave

cdef enum:
    # Parcels that the lanes may be reading, and two more that the link may be carrying.
    READ_AHEAD = 3
    PARCELS = 5
    # A wave takes as long as its largest page, so several overlap. CUDA has 8 hardware queues by default.
    MOST_SLOTS = 8


@cython.final
cdef class Pipeline:
    cdef Planner _planner
    cdef list _names
    cdef Stream _home
    cdef Backend _backend
    cdef bint _places
    cdef int64_t _columns
    cdef int64_t _wave_count
    cdef int64_t _started
    cdef int64_t _parcel_bytes
    cdef int64_t _slot_bytes
    cdef int64_t _slot_count
    cdef int64_t _opened_until
    cdef Buffer _memory
    cdef Origins _origins
    cdef Event _summed
    cdef object _open_files
    cdef list _waves
    cdef list _uploads
    cdef list _streams
    cdef void* _wave_at[5]
    cdef void* _upload_at[5]
    cdef void* _stream_at[8]
    cdef Function _unsnap
    cdef Function _read_levels
    cdef Function _count_kept
    cdef Function _sum_counts
    cdef Function _place_values

    cdef int _measure(self, Wave wave) except -1
    cdef int _take_host_memory(self, Parcel parcel) except -1
    cdef int _take_device_memory(self, int64_t budget_bytes) except -1
    cdef int _open_batch(self) except -1
    cdef int _abandon(self) except -1
    cdef int _check(self, int status) except -1 nogil
    cdef int _await(self, Event event) except -1 nogil
    cdef int _start_next(self) except -1 nogil
    cdef int _run_waves(self) except -1 nogil
    cdef int _upload(self, Wave wave, int64_t base, Stream stream) except -1 nogil
    cdef int _upload_pageable(self, Wave wave, int64_t base, Stream stream) except -1
    cdef int _unzip(self, Wave wave, int64_t base, int64_t scratch, Stream stream) except -1
    cdef int _decode(self, Wave wave, int64_t base, int64_t scratch, Stream stream) except -1 nogil

cdef int _launch(Function function, Stream stream, int64_t programs, int64_t layers, int64_t a, int64_t b, int64_t c, int64_t d, int count) except -1 nogil
