"""What a job must wait for, and the stream that it runs on."""

from functools import cache

import cython
from cython.cimports.memferry.backends.base import PUT_BYTES
from cython.cimports.memferry.transfer.cargo import ACROSS, DOWN
from cython.cimports.memferry.transfer.conductor import jobs_writing
from cython.cimports.memferry.transfer.host_job import run_on_host
from cython.cimports.memferry.transfer.job import FINISHED, SOLO_BYTES, new_job
from cython.cimports.memferry.transfer.staging import SMALL_BYTES

from memferry.arrays.view import View
from memferry.backends.device import Stream
from memferry.settings import switch_setting
from memferry.transfer.cargo import Cargo
from memferry.transfer.job import Job


@cache
def stages_on_cpu() -> bool:
    return switch_setting("cpu_staging", None, default=False)


def new_precedence() -> "Precedence":
    precedence = cython.declare(Precedence, Precedence.__new__(Precedence))
    precedence.streams = []
    return precedence


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Precedence:
    """The streams and the unfinished jobs that some work has to come after."""

    streams: list[Stream]
    jobs: list[Job] | None

    def has(self, stream: Stream) -> bool:
        known = cython.declare(Stream)
        for known in self.streams:  # noqa: SIM110 - a generator would cost more than the search
            if known.ref.id == stream.ref.id and known.device is stream.device:
                return True
        return False

    def add_stream(self, stream: Stream | None) -> int:
        if stream is not None and not self.has(stream):
            if stream.ref.handle:
                stream.refuse_capture()
            self.streams.append(stream)
        return 0

    def add_users_of(self, view: View, unknown_too: bool) -> bool:
        """Come after whatever may still use an array. True if one of our jobs is writing it.

        With `unknown_too`, an array that was used on a stream that we could not keep waits for them all.
        """
        self.add_stream(view.stream)
        if view.device is not None and view.buffer is not None:
            for stream in view.buffer._other_streams or ():
                self.add_stream(stream)
            if unknown_too and view.buffer.block.untracked and not view.fresh:
                self.add_stream(view.device.behind_everything())
        writers = None if view.fresh or view.file is not None else jobs_writing(view)
        if writers:
            self.jobs = list(dict.fromkeys((self.jobs or []) + writers))
        return bool(writers)

    def impose_on(self, stream: Stream) -> int:
        for earlier in self.streams:
            stream.follow(earlier)
        for job in self.jobs or ():
            cython.cast(Job, job).join(stream)
        return 0

    def is_over(self) -> bool:
        stream = cython.declare(Stream)
        for stream in self.streams:
            if not stream.done():
                return False
        return not self.jobs

    def wait(self) -> int:
        for stream in self.streams:
            stream.synchronize()
        for job in self.jobs or ():
            cython.cast(Job, job).drive(FINISHED)
        return 0


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Route:
    """Arrays that go the same way, and so can travel as one job."""

    cargo: Cargo
    before: Precedence
    host_waits: bool

    def _own_stream(self, named: Stream | None, blocking: bool) -> Stream | None:
        """The user's stream to run on, or None for a side stream.

        A side stream gains nothing if the same stream comes both before and after the job, and for a small
        blocking call it costs more than the copy.
        """
        brief = blocking and self.cargo.nbytes <= SMALL_BYTES
        fits = named is not None and named.device is self.cargo.device and self.before.has(named)
        if fits and (brief or not blocking):
            return named
        return self.before.streams[0] if brief else None

    def finishes_on_cpu(self, blocking: bool) -> bool:
        """A CPU device's arrays need no ring if nothing else still uses them, and small ones no job."""
        if self.cargo.device.started().host_visible and not stages_on_cpu() and self.before.is_over():
            self.cargo.move_in_place()
        if not self.cargo.in_place:
            return False
        # Lanes would only take turns at the file's lock.
        is_save = self.cargo.direction == DOWN and cython.cast(View, self.cargo.pairs[0][1]).file is not None
        if self.cargo.nbytes > SOLO_BYTES and not (is_save and blocking):
            return False
        run_on_host(self.cargo)
        return True

    def put(self, named: Stream | None) -> bool:
        """Queue a staged upload with no job, if it is one tiny, plain array."""
        if self.cargo.nbytes > PUT_BYTES or len(self.cargo.pairs) > 1 or self.host_waits:
            return False
        dst = cython.declare(View, self.cargo.pairs[0][0])
        src = cython.declare(View, self.cargo.pairs[0][1])
        if src.swap_unit or src.file is not None or not src.is_laid_out_like(dst):
            return False
        stream = cython.declare(Stream, self._own_stream(named, True))
        if stream.backend.reads_pageable:
            return False
        self.before.impose_on(stream)
        with cython.nogil:
            status = stream.backend.put(dst.address, src.address, src.nbytes, stream.ref.handle)
        stream.backend.check(status, "transfer")
        return True

    def make_job(self, named: Stream | None, blocking: bool) -> Job:
        """`named` is the stream on which the caller wants the result."""
        cargo = self.cargo
        stream = self._own_stream(named, blocking)
        purpose = None if stream is not None else (cargo.direction, cargo.nbytes <= SMALL_BYTES)
        if stream is not None:
            self.before.impose_on(stream)
            job = new_job(cargo, stream, stream)
        elif cargo.in_place or (
            (cargo.nbytes <= SMALL_BYTES or cargo.direction == ACROSS) and self.before.is_over()
        ):
            # An event on an idle stream takes as long to complete as such a copy.
            stream = cargo.device.companion(purpose)
            job = new_job(cargo, stream, stream)
            job.behind = False
        else:
            first = cython.declare(Stream, self.before.streams[0])
            # Only jobs that wait for the same things may hold each other up.
            awaited = tuple([cython.cast(Stream, earlier).ref.id for earlier in self.before.streams])
            held = cargo.device.companion((purpose, awaited, object() if self.before.jobs else None))
            job = new_job(cargo, cargo.device.companion(purpose), held)
            if len(self.before.streams) > 1 or self.before.jobs:
                self.before.impose_on(held)
                first = held
            job.gate_on(first)
        job.host_waits = self.host_waits
        if not blocking and not job.is_quick():
            job.mark_end()
        return job
