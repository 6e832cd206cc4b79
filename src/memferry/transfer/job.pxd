from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from memferry.backends.base cimport Backend
from memferry.backends.device cimport Stream
from memferry.system.lanes cimport Task
from memferry.system.native cimport pthread_mutex_t
from memferry.transfer.cargo cimport Cargo
from memferry.transfer.staging cimport Reservation, Staging

cdef enum:
    SOLO_BYTES = 131072  # the caller is quicker alone

# How far to drive a job.
cdef enum Goal:
    NUDGED      # as far as it goes without waiting
    FLUSHED     # every chunk is queued, behind waits for the lanes where need be
    SEALED      # and the end event covers the lanes' work too
    FINISHED
    RETIRED     # a small upload is staged and queued, and left to its stream


cdef class Job(Task):
    cdef Cargo cargo
    cdef Backend backend
    cdef Staging _staging
    cdef Reservation* _reservation
    cdef uint32_t* _flags
    cdef char* _ring
    cdef pthread_mutex_t _mutex

    cdef Stream free_stream
    cdef Stream held_stream
    cdef uintptr_t _stream
    cdef uintptr_t _gate
    cdef uint64_t gate_id
    cdef uintptr_t end
    cdef bint behind
    cdef bint host_waits
    cdef bint _leaves_pieces

    cdef size_t _chunk_bytes
    cdef size_t _piece_bytes
    cdef size_t _chunks
    cdef size_t _slots
    cdef size_t _touches
    cdef size_t _pieces
    cdef size_t _submitted
    cdef uint64_t _moved
    cdef uint32_t _last_flag
    cdef bint _committed
    cdef bint _sealed
    cdef uint32_t _starved
    cdef uint32_t _unpinnable
    cdef uint32_t _at_gate
    cdef uint32_t _stage
    cdef int64_t _checked_ns
    cdef int _generation

    cdef uint32_t _finished
    cdef int status
    cdef void* next_job
    cdef list callbacks

    cdef int gate_on(self, Stream stream) except -1
    cdef int mark_end(self) except -1
    cdef bint is_quick(self) noexcept
    cdef bint is_finished(self) noexcept nogil
    cdef bint waits_at_gate(self) noexcept nogil
    cdef void _cut(self, size_t chunk_bytes, size_t slots) noexcept nogil
    cdef int _reserve(self, bint blockable) noexcept nogil
    cdef int _open(self, Goal goal) noexcept nogil
    cdef uint32_t* _counter(self, size_t chunk) noexcept nogil
    cdef uint32_t _count_when_moved(self, size_t chunk) noexcept nogil
    cdef uint64_t released_pieces(self) noexcept nogil
    cdef void run_piece(self, uint64_t piece) noexcept nogil
    cdef int _wait_for_lanes(self, size_t chunk) noexcept nogil
    cdef int _submit(self, Goal goal) noexcept nogil
    cdef size_t _chunks_at_once(self, size_t chunk) noexcept nogil
    cdef int _seal(self) noexcept nogil
    cdef int _step(self, Goal goal) noexcept nogil
    cdef void _close(self, int status) noexcept nogil
    cdef bint _has_reached(self, Goal goal) noexcept nogil
    cdef bint advance(self, Goal goal, bint helping) noexcept nogil
    cdef void catch_up(self) noexcept
    cdef bint _advance_and_unlock(self, Goal goal, bint helping) noexcept nogil
    cdef int _check_health(self) noexcept nogil
    cdef bint _pursue(self, Goal goal, int64_t patience_ns) noexcept nogil
    cdef bint finishes_at_once(self) except -1
    cdef int drive(self, Goal goal) except -1
    cdef int join(self, Stream stream) except -1
    cdef int _retire(self) noexcept nogil
    cdef void cancel(self) noexcept


cdef bint _is_eager(Goal goal) noexcept nogil
cdef bint _is_worth_lanes(size_t nbytes, Goal goal) noexcept nogil
cdef Job new_job(Cargo cargo, Stream free_stream, Stream held_stream)
