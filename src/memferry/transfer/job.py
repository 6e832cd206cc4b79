"""The staging pipeline, for both directions and every back end.

A job's bytes are cut into chunks, which take turns in a ring of pinned slots. The device copies a whole
chunk at a time; lanes fill or empty it in smaller pieces. The two sides meet only at flags in pinned memory:

* one flag that the stream raises: to 1 when the work before the job is done, then by 1 for each chunk;
* a counter for each slot, which the lanes raise by 1 for each piece.

One thread at a time, the caller or the conductor, makes the driver calls. It queues a chunk when the lanes
are ready for it, so a job takes no slot and no place on a stream while it waits for its producer. Only when
a user's stream must wait for the job are the remaining chunks queued at once, each behind its counter.

The flag after each chunk also makes the copy engine serve other streams, which it does not do between
plain copies. That is why a copy that needs no staging is cut into chunks as well.
"""

import os
from collections.abc import Callable

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.memferry.backends.base import AT_CAP, FORKED, NO_MEMORY, NO_THREAD, NOT_READY, OK
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import HUGE_PAGE_BYTES, PAGE_BYTES
from cython.cimports.memferry.system.threads import PATIENCE_NS, back_off, now_ns
from cython.cimports.memferry.transfer.cargo import ACROSS, DOWN, UP
from cython.cimports.memferry.transfer.cutting import chunk_bytes_for, piece_bytes_for, ring_bytes_for
from cython.cimports.memferry.transfer.job import FINISHED, FLUSHED, NUDGED, RETIRED, SEALED, SOLO_BYTES, Goal
from cython.cimports.memferry.transfer.staging import SMALL_BYTES, staging_for

from memferry.backends.base import Backend
from memferry.backends.device import Stream
from memferry.errors import OutOfMemory, report_slow_path
from memferry.memory.resource import trim
from memferry.system.lanes import Task
from memferry.system.limits import lane_count
from memferry.transfer.cargo import Cargo
from memferry.transfer.staging import Staging

UNSTAGED_CHUNK_BYTES = cython.declare(cython.size_t, 64 << 20)
WAKING_BYTES = cython.declare(cython.size_t, 2 << 20)
BURST_NS = cython.declare(int64_t, 400_000)
CACHED_BACKLOG = cython.declare(cython.size_t, 4)  # chunks
CACHED_FROM_BYTES = cython.declare(cython.size_t, 128 << 20)
CACHED_IN_PLACE_BYTES = cython.declare(cython.size_t, 32 << 20)
PAIRING_BACKLOG = cython.declare(cython.size_t, 3)  # chunks
TAIL_BYTES = cython.declare(cython.size_t, 16 << 20)  # nothing would push these out of the lanes' caches
FLAG_WORDS = cython.declare(cython.size_t, 16)  # a cache line for each flag
MOMENT_NS = cython.declare(int64_t, 30_000)
QUICK_BYTES = cython.declare(cython.size_t, 128 << 10)  # these take less than a moment
QUICK_ACROSS_BYTES = cython.declare(cython.size_t, 32 << 20)
HEALTH_CHECK_NS = cython.declare(int64_t, 50_000_000)

generation = cython.declare(cython.int, 0)
last_wanted_ns = cython.declare(uint64_t, 0)


def _is_eager(goal: Goal) -> bool:
    return goal in (FLUSHED, SEALED)


def _is_worth_lanes(nbytes: int, goal: Goal) -> bool:
    """Waking the lanes takes about as long as copying a megabyte, so for less there must be a burst."""
    if nbytes <= SOLO_BYTES:
        return False
    previous_ns, now = cython.cast(int64_t, native.load64(cython.address(last_wanted_ns))), now_ns()
    native.store64(cython.address(last_wanted_ns), now)
    return nbytes >= WAKING_BYTES or goal < FINISHED or now - previous_ns < BURST_NS


def new_job(cargo: Cargo, free_stream: Stream, held_stream: Stream) -> "Job":
    """A job runs on `free_stream` if the work before it is done when it starts, else on `held_stream`."""
    cargo.pack()
    job = cython.declare(Job, Job.__new__(Job))
    job.cargo, job.free_stream, job.held_stream = cargo, free_stream, held_stream
    job.backend = free_stream.backend
    job._staging = staging_for(cargo.device)
    job._generation = generation
    job.behind = True
    job._leaves_pieces = cargo.direct_file is not None and lane_count() > 1
    return job


@cython.no_gc
@cython.cclass
class Job(Task):
    cargo: Cargo
    backend: Backend
    free_stream: Stream
    held_stream: Stream
    gate_id: int  # of the stream that the gate was recorded on
    end: int  # an event behind the job, if one was asked for
    behind: bool  # the work before the job is not known to be done
    host_waits: bool  # that work may write the host array, so the lanes must wait for it too
    status: int  # once it is finished
    next_job: cython.p_void
    callbacks: list[Callable[[], object]] | None

    _gate: int  # an event behind the work before the job; without one, that is what `free_stream` holds
    _stream: int
    _staging: Staging
    _reservation: cython.pointer
    _mutex: native.pthread_mutex_t
    _leaves_pieces: bool  # a caller that waited for the disk could not refill the ring
    _touches: int  # the first pieces only fault pages in
    _submitted: int  # chunks that are queued on the stream
    _last_flag: int
    _committed: bool  # the stream waits for the lanes, so the job cannot be given up
    _sealed: bool
    _checked_ns: int
    _generation: int

    # Threads that do not hold the mutex read these, so they are loaded and stored atomically.
    _finished: int
    _stage: int  # the furthest goal reached
    _moved: int  # chunks that the lanes are done with
    _at_gate: int
    _starved: int
    _unpinnable: int

    def __dealloc__(self) -> None:
        if self._gate:
            self.backend.destroy_event(self._gate)
        if self.end:
            self.backend.destroy_event(self.end)

    def gate_on(self, stream: Stream) -> int:
        """Start only after what `stream` holds now."""
        self.gate_id = stream.ref.id
        self._at_gate = self.gate_id != 0
        status = self.backend.create_event(cython.address(self._gate))
        return self.backend.check(
            status or self.backend.record(self._gate, stream.ref.handle), "start a transfer"
        )

    def mark_end(self) -> int:
        """Put an event behind the job, unless it has one or is over. No other thread knows the job."""
        if self.end or self.is_finished():
            return 0
        status = self.backend.create_event(cython.address(self.end))
        if not status and self._reservation and self._submitted == self._chunks:
            status = self.backend.record(self.end, self._stream)
        return self.backend.check(status, "start a transfer")

    def is_quick(self) -> bool:
        """Whether it should be over in a moment, so that an event or the conductor would only delay it."""
        most_bytes = QUICK_ACROSS_BYTES if self.cargo.direction == ACROSS else QUICK_BYTES
        return not self.behind and self.cargo.nbytes <= most_bytes

    def is_finished(self) -> bool:
        """If so, this thread sees all the bytes that the job has moved."""
        return native.load32(cython.address(self._finished))

    def waits_at_gate(self) -> bool:
        return native.load32(cython.address(self._at_gate))

    def _cut(self, chunk_bytes: int, slots: int) -> None:
        nbytes = self.cargo.nbytes
        self._chunk_bytes = chunk_bytes
        self._chunks = max((nbytes + chunk_bytes - 1) // chunk_bytes, 1)
        self._slots = min(slots, self._chunks)
        if self.cargo.staged:
            self._piece_bytes = piece_bytes_for(self.cargo, chunk_bytes)
            self._pieces = (nbytes + self._piece_bytes - 1) // self._piece_bytes
            # Lanes that meet in a fresh huge page each clear one of their own, and all but one throw it away.
            self._touches = (
                nbytes // HUGE_PAGE_BYTES if self.cargo.direction == DOWN and nbytes > SMALL_BYTES else 0
            )

    def _reserve(self, blockable: bool) -> int:
        """Get the flags and the ring. Where memory is short, the ring is smaller."""
        nbytes = self.cargo.nbytes
        bulk = cython.declare(
            cython.bint, self.cargo.staged and not self.cargo.in_place and nbytes > SMALL_BYTES
        )
        if self.cargo.staged:
            chunk_bytes = chunk_bytes_for(self.cargo)
            self._cut(chunk_bytes, ring_bytes_for(self.cargo) // chunk_bytes)
        else:
            self._cut(max(nbytes, 1) if self.cargo.direction == ACROSS else UNSTAGED_CHUNK_BYTES, 0)
        while True:
            # Whole pages keep every ring aligned for the copy engine.
            flag_bytes = native.round_up((1 + self._slots) * FLAG_WORDS * 4, PAGE_BYTES if bulk else 256)
            ring_bytes = native.round_up(
                min(nbytes, self._slots * self._chunk_bytes), PAGE_BYTES if bulk else 256
            )
            status = self._staging.reserve(
                flag_bytes + (0 if self.cargo.in_place else ring_bytes),
                bulk,
                blockable,
                cython.address(self._reservation),
            )
            if status == OK:
                break
            if status == AT_CAP and bulk and self._slots >= 8:
                self._cut(self._chunk_bytes, self._slots // 2)
            elif status != AT_CAP and bulk:
                bulk = False
                native.store32(cython.address(self._unpinnable), True)
                self._cut(SMALL_BYTES // 8, 8)
            else:
                native.store32(cython.address(self._starved), True)
                return NOT_READY if status == AT_CAP else status
        self._flags = cython.cast(cython.pointer[uint32_t], self._reservation.block.address)
        self._ring = cython.cast(cython.p_char, self._flags) + flag_bytes
        for line in range(1 + self._slots):
            self._flags[line * FLAG_WORDS] = 0
        return OK

    def _open(self, goal: Goal) -> int:
        """Take staging memory and a stream: after the gate, unless a stream has to wait for the job."""
        status = cython.declare(cython.int, NOT_READY)
        if self.behind and self._gate:
            status = self.backend.query_event(self._gate)
            if status not in (OK, NOT_READY):
                return status
            self.behind = status == NOT_READY
        if self.behind and self._gate and self.cargo.staged and not _is_eager(goal):
            return NOT_READY
        status = self._reserve(self.behind)
        if status == NOT_READY and self.behind and not self._gate:
            # Once its stream has drained, the job may use the memory that blockable work cannot.
            status = self.backend.create_event(cython.address(self._gate))
            return status or self.backend.record(self._gate, self.free_stream.ref.handle) or NOT_READY
        if status:
            return status
        self._stream = self.held_stream.ref.handle if self.behind else self.free_stream.ref.handle
        self._last_flag = 1
        if self.behind and self._gate:
            status = self.backend.wait_event(self._stream, self._gate)
        if self.behind and self.host_waits:
            status = status or self.backend.write_flag(self._stream, self._flags, 1)
        else:
            native.store32(self._flags, 1)
        if self.cargo.staged and _is_worth_lanes(self.cargo.nbytes, goal):
            self.post(self.cargo.nbytes <= SMALL_BYTES)
        return status

    def _counter(self, chunk: int) -> cython.pointer:
        return self._flags + (1 + chunk % self._slots) * FLAG_WORDS

    def _count_when_moved(self, chunk: int) -> int:
        per_chunk = self._chunk_bytes // self._piece_bytes
        return chunk // self._slots * per_chunk + min(per_chunk, self._pieces - chunk * per_chunk)

    def released_pieces(self) -> int:
        flag = native.load32(self._flags)
        if not flag:
            return 0
        chunks = flag - 1 + (self._slots if self.cargo.direction == UP else 0)
        return self._touches + min(self._pieces, chunks * (self._chunk_bytes // self._piece_bytes))

    def run_piece(self, piece: int) -> None:
        if piece < self._touches:
            self.cargo.touch(piece * HUGE_PAGE_BYTES)
            return
        start = (piece - self._touches) * self._piece_bytes
        chunk = start // self._chunk_bytes
        past_cache = cython.declare(cython.bint, True)
        if self.cargo.in_place:
            past_cache = self.cargo.nbytes > CACHED_IN_PLACE_BYTES
        elif self.cargo.direction == DOWN:
            past_cache = self.cargo.nbytes > SMALL_BYTES
        elif self.cargo.nbytes >= CACHED_FROM_BYTES and start + TAIL_BYTES < self.cargo.nbytes:
            # Ordinary stores are slower, but the device reads the shared cache faster than memory that is
            # being written. They pay while the lanes are well ahead of the link.
            past_cache = chunk + 1 < native.load32(self._flags) + CACHED_BACKLOG
        staged = self._ring + start % (self._slots * self._chunk_bytes)
        if self.cargo.in_place:
            staged = cython.NULL
        self.cargo.move(start, min(self._piece_bytes, self.cargo.nbytes - start), staged, past_cache)
        native.add32(self._counter(chunk), 1)

    def _wait_for_lanes(self, chunk: int) -> int:
        """Make the stream wait until the lanes are done with a chunk."""
        if not self.post(self.cargo.nbytes <= SMALL_BYTES):
            return NO_THREAD
        self._committed = True
        return self.backend.wait_flag(self._stream, self._counter(chunk), self._count_when_moved(chunk))

    def _submit(self, goal: Goal) -> int:
        """Queue the chunks that the lanes are ready for or, if the goal is eager, all that are left."""
        lead = self._slots if self.cargo.direction == DOWN else 0
        status = cython.declare(cython.int, OK)
        while not status and self._submitted < self._chunks:
            chunk = self._submitted
            if self.cargo.staged and chunk >= self._moved + lead:
                if not _is_eager(goal):
                    break
                status = self._wait_for_lanes(chunk - lead)
            count = 1 if _is_eager(goal) else self._chunks_at_once(chunk)
            if not count:
                break
            start = chunk * self._chunk_bytes
            nbytes = min(count * self._chunk_bytes, self.cargo.nbytes - start)
            staged = self._ring + chunk % max(self._slots, 1) * self._chunk_bytes
            self._last_flag += count
            if not self.cargo.in_place:
                status = status or self.cargo.queue(start, nbytes, staged, self._stream)
            # A flag takes the device 2 us, and nobody will look at those of a retired job.
            if goal != RETIRED:
                status = status or self.backend.write_flag(self._stream, self._flags, self._last_flag)
            if self.end and chunk + count == self._chunks:
                status = status or self.backend.record(self.end, self._stream)
            self._submitted += count
        return status

    def _chunks_at_once(self, chunk: int) -> int:
        """Each upload leaves the link idle for 7 us, so while it has enough to do, chunks go in pairs."""
        if self.cargo.direction != UP or not self.cargo.staged or self.cargo.nbytes <= SMALL_BYTES:
            return 1
        if chunk % self._slots + 1 == self._slots or chunk + 1 == self._chunks:
            return 1
        if self._moved > chunk + 1:
            return 2
        return 0 if self._last_flag >= native.load32(self._flags) + PAIRING_BACKLOG else 1

    def _seal(self) -> int:
        """A download ends with the lanes' work, so move the end event behind that."""
        if self.cargo.direction != DOWN or not self.cargo.staged or self._moved == self._chunks:
            return OK
        status = cython.declare(cython.int, OK)
        for chunk in range(max(self._moved, self._chunks - self._slots), self._chunks):
            status = status or self._wait_for_lanes(chunk)
        self._last_flag += 1
        status = status or self.backend.write_flag(self._stream, self._flags, self._last_flag)
        return status or self.backend.record(self.end, self._stream)

    def _retire(self) -> int:
        self.withdraw()
        status = self._staging.retire(self._reservation, self._stream)
        if not status:
            self._reservation = cython.NULL
        return status

    def _step(self, goal: Goal) -> int:
        if not self._reservation:
            status = self._open(goal)
            if status:
                return status
        if self.cargo.direction == UP and self.cargo.staged and not self._posted and goal < FINISHED:
            while self.lend_a_hand():
                pass
        while self.cargo.staged and self._moved < self._chunks:
            if native.load32(self._counter(self._moved)) < self._count_when_moved(self._moved):
                break
            native.store64(cython.address(self._moved), self._moved + 1)
        status = self._submit(goal)
        if goal == RETIRED and self._submitted == self._chunks:
            return status or self._retire()
        if goal == SEALED and not self._sealed:
            status = status or self._seal()
            self._sealed = True
        if status or self._submitted < self._chunks or native.load32(self._flags) < self._last_flag:
            return status or NOT_READY
        return OK if not self.cargo.staged or self._moved >= self._chunks else NOT_READY

    def _close(self, status: int) -> None:
        self.withdraw()
        if self._reservation:
            if status:
                # Let the stream run out, so that it uses neither end after the error is raised.
                for slot in range(self._slots):
                    native.store32(self._counter(slot), 1 << 30)
                self.backend.synchronize(self._stream)
            self._staging.release(self._reservation)
            self._reservation = cython.NULL
        self.status = status
        native.store32(cython.address(self._finished), True)

    def _has_reached(self, goal: Goal) -> bool:
        return self.is_finished() or goal <= native.load32(cython.address(self._stage))

    def advance(self, goal: Goal, helping: bool) -> bool:
        """Do what can be done now, unless another thread is at it. True if something moved."""
        if native.lock_is_taken(cython.address(self._mutex)):
            return False
        return self._advance_and_unlock(goal, helping)

    def catch_up(self) -> None:
        """Close the job if the device is done with it, even while another thread is looking at it."""
        with cython.nogil:
            native.lock(cython.address(self._mutex))
            self._advance_and_unlock(NUDGED, False)

    def _advance_and_unlock(self, goal: Goal, helping: bool) -> bool:
        progress = self._submitted + self._moved
        helped = cython.declare(cython.bint, False)
        if not self._finished:
            self.backend.poll()
            status = self._step(goal)
            if not self.behind or self._reservation:
                native.store32(cython.address(self._at_gate), False)
            if (
                status == NOT_READY
                and self._reservation
                and self.cargo.staged
                and (helping or not self._posted)
            ):
                helped = self.lend_a_hand()
            if status == NOT_READY and not helped and progress == self._submitted + self._moved:
                status = self._check_health()
            if status != NOT_READY:
                self._close(status)
            elif self._sealed or (self._reservation and self._submitted == self._chunks):
                native.store32(cython.address(self._stage), SEALED if self._sealed else FLUSHED)
        moved = cython.declare(
            cython.bint, helped or self._finished or progress != self._submitted + self._moved
        )
        native.unlock(cython.address(self._mutex))
        return moved

    def _check_health(self) -> int:
        """A device that has failed raises no more flags, so ask it now and then."""
        now = now_ns()
        if self._checked_ns and now - self._checked_ns < HEALTH_CHECK_NS:
            return NOT_READY
        status = self.backend.query_stream(self.backend.quiet.handle) if self._checked_ns else OK
        self._checked_ns = now
        return status or NOT_READY

    def _pursue(self, goal: Goal, patience_ns: int) -> bool:
        started_ns = idle_since_ns = now_ns()
        while True:
            moved = self.advance(goal, goal >= FINISHED and not self._leaves_pieces)
            if self._has_reached(goal):
                return True
            now = now_ns()
            if now - started_ns > patience_ns:
                return False
            if moved:
                idle_since_ns = now
            else:
                back_off(idle_since_ns)

    def finishes_at_once(self) -> bool:
        """Wait a moment for a quick job that is under way."""
        if self._reservation and self.is_quick():
            with cython.nogil:
                self._pursue(FINISHED, MOMENT_NS)
        if self.is_finished():
            self.drive(FINISHED)  # which raises if it failed
        return self.is_finished()

    def drive(self, goal: Goal) -> int:
        """Work on the job, without the GIL, until it has reached `goal`. Ctrl-C interrupts this."""
        if self._generation != generation and not self.is_finished():
            self.backend.check(FORKED, "wait for a transfer of the parent process")
        reached = cython.declare(cython.bint, self.is_finished())
        # Only while no other thread has the job.
        may_retry = cython.declare(cython.bint, self.callbacks is None and not reached)
        while not reached:
            with cython.nogil:
                reached = self._pursue(goal, PATIENCE_NS)
            if not reached:
                PyErr_CheckSignals()
                self.cargo.report(native.load64(cython.address(self._moved)) * self._chunk_bytes)
            elif may_retry and self.status == NO_MEMORY and self._starved and not self._flags:
                trim()  # idle pools may hold all that the system pins
                may_retry = reached = self._finished = self._starved = self._unpinnable = False
                self.status = OK
        status = cython.declare(cython.int, self.status if self.is_finished() else OK)
        if status == NO_MEMORY and self._starved and not self._flags:
            raise OutOfMemory(
                f"cannot transfer on {self.cargo.device}: the system refuses to pin memory for staging. "
                "Close some pinned buffers"
            )
        if native.load32(cython.address(self._starved)):
            report_slow_path(
                "staging memory was used up, so a call waited for earlier transfers or its stream"
            )
        if native.load32(cython.address(self._unpinnable)):
            report_slow_path("the system pins no more memory, so bulk transfers use a small ring", warn=True)
        self.backend.check(status, "transfer")
        return self.cargo.check_files()

    def join(self, stream: Stream) -> int:
        """Hold later work on `stream` behind the job."""
        if not self.end or stream.device.kind != self.cargo.device.kind:  # an interrupted call has no event
            return self.drive(FINISHED)
        self.drive(SEALED)
        if self.is_finished() or (
            stream.backend is self.backend and stream.ref.id == self.free_stream.ref.id
        ):
            return 0
        return self.backend.check(
            stream.backend.wait_event(stream.ref.handle, self.end), "wait for a transfer"
        )

    def cancel(self) -> None:
        """Stop touching the host arrays, if that can be done. No other thread knows the job."""
        if not self._reservation:
            self._finished = True
        elif self.cargo.staged and not self._committed:
            # The chunks that were queued may have gone without flags.
            self.backend.write_flag(self._stream, self._flags, self._last_flag)
            self.withdraw()
            self.cursor = self._touches + self._pieces
            self._moved = self._chunks = self._submitted


def _next_generation() -> None:
    global generation
    generation += 1


os.register_at_fork(after_in_child=_next_generation)
