"""Seeing jobs through that no caller is waiting for.

The conductor thread makes their driver calls and never takes the GIL. It passes finished jobs to a Python
thread, which drops the arrays that they kept alive.
"""

import atexit
import itertools
import os
import threading
from contextlib import suppress

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memset
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import doze, now_ns, spawn
from cython.cimports.memferry.transfer.conductor import Mailbox
from cython.cimports.memferry.transfer.job import FINISHED, NUDGED

from memferry.arrays.view import View
from memferry.errors import Error, report_slow_path
from memferry.memory.resource import before_trim
from memferry.transfer.job import Job

EXIT_PATIENCE_S = 10  # dropping an array may wait for a device that never answers

started = cython.declare(Mailbox)
finished = cython.declare(Mailbox)
conducting = cython.declare(cython.bint, False)
releasing = cython.declare(cython.bint, False)
_in_flight = cython.declare(dict, {})  # a set that keeps its order
_dropping = threading.Lock()
_kept_at_exit = cython.declare(list, None)


def adopt(job: Job) -> int:
    """Finish a job in the background, keeping its arrays alive until then."""
    job.callbacks = []
    _in_flight[job] = None
    native.keep_object(cython.cast(cython.p_void, job))
    _put(cython.address(started), cython.cast(cython.p_void, job))
    if not (conducting and releasing) and not _start_threads():
        job.drive(FINISHED)
        let_go(job)
        report_slow_path("no thread could be started, so a call with wait=False blocked", warn=True)
    return 0


def _start_threads() -> bool:
    global conducting, releasing
    conducting = conducting or spawn(_conduct, cython.NULL, "memferry-queue")
    with suppress(RuntimeError):  # also what Python 3.12 raises during its exit
        if not releasing:
            threading.Thread(target=_let_go_forever, name="memferry-release", daemon=True).start()
            releasing = True
    return conducting and releasing


def let_go(job: Job) -> int:
    """Drop what a finished job kept alive, and call back those who asked. A second call does nothing."""
    callbacks, job.callbacks = job.callbacks, None
    _in_flight.pop(job, None)
    job.cargo.pairs = []
    for callback in callbacks or ():
        callback()
    return 0


def jobs_writing(view: View) -> list[Job] | None:
    """The unfinished jobs that write to the memory of `view`."""
    if not _in_flight:
        return None
    job = cython.declare(Job)
    writers = []
    for job in list(_in_flight):
        if not job.is_finished() and job.cargo.writes_to(view):
            writers.append(job)
    return writers


def jobs_using(view: View) -> list[Job]:
    """The unfinished jobs that read or write the device memory of `view`."""
    job = cython.declare(Job)
    end = cython.declare(View)
    users = []
    for job in list(_in_flight):
        for end in () if job.is_finished() else itertools.chain.from_iterable(job.cargo.pairs):
            if end is not None and end.device is view.device and end.overlaps(view):
                users.append(job)
                break
    return users


def _put(box: cython.pointer, job: cython.p_void) -> None:
    cython.cast(Job, job).next_job = cython.NULL
    native.lock(cython.address(box.mutex))
    if box.first:
        cython.cast(Job, box.last).next_job = job
    else:
        box.first = job
    box.last = job
    native.pthread_cond_signal(cython.address(box.arrival))
    native.unlock(cython.address(box.mutex))


def _take_all(box: cython.pointer, wait: bool) -> cython.p_void:
    native.lock(cython.address(box.mutex))
    while wait and not box.first:
        native.pthread_cond_wait(cython.address(box.arrival), cython.address(box.mutex))
    chain = box.first
    box.first = cython.NULL
    native.unlock(cython.address(box.mutex))
    return chain


def _conduct(unused: cython.p_void) -> cython.p_void:
    first = cython.declare(cython.p_void, cython.NULL)
    blocked_id = cython.declare(uint64_t)
    link = cython.address(first)
    idle_since_ns = now_ns()
    while True:
        link[0] = _take_all(cython.address(started), not first)
        if link[0]:
            idle_since_ns = now_ns()
        link = cython.address(first)
        blocked_id = 0
        while link[0]:
            job = link[0]
            # Jobs behind one stream are in order: if the first must wait, the driver need not be asked again.
            if not (cython.cast(Job, job).waits_at_gate() and cython.cast(Job, job).gate_id == blocked_id):
                if cython.cast(Job, job).advance(NUDGED, False):
                    idle_since_ns = now_ns()
                elif cython.cast(Job, job).waits_at_gate():
                    blocked_id = cython.cast(Job, job).gate_id
            if cython.cast(Job, job).is_finished():
                link[0] = cython.cast(Job, job).next_job
                _put(cython.address(finished), job)
            else:
                link = cython.address(cython.cast(Job, job).next_job)
        if first:
            doze(idle_since_ns)


def _let_go_forever() -> None:
    while True:
        with cython.nogil:
            chain = _take_all(cython.address(finished), True)
        while chain:
            with _dropping:
                chain = _let_go_of(chain)


def _let_go_of(adopted: cython.p_void) -> cython.p_void:
    job = cython.cast(Job, adopted)
    if _kept_at_exit is not None:
        _kept_at_exit.append((job, job.cargo.pairs))
    native.drop_object(adopted)
    let_go(job)
    try:
        job.backend.check(job.status, "transfer")
    except Error as error:
        report_slow_path(f"a transfer failed in the background: {error}", warn=True)
    return job.next_job


@atexit.register
def _stop_dropping() -> None:
    """A tensor's destructor takes the GIL anew. In a daemon thread during exit, that aborts the process."""
    global _kept_at_exit
    _kept_at_exit = []
    if _dropping.acquire(timeout=EXIT_PATIENCE_S):
        _dropping.release()


def _let_go_of_finished() -> None:
    for job in list(_in_flight):
        cython.cast(Job, job).catch_up()
        if cython.cast(Job, job).is_finished():
            let_go(job)


def _forget_parent_jobs() -> None:
    global conducting, releasing, _dropping
    conducting = releasing = False
    _dropping = threading.Lock()
    memset(cython.address(started), 0, cython.sizeof(started))
    memset(cython.address(finished), 0, cython.sizeof(finished))
    _in_flight.clear()


before_trim.append(_let_go_of_finished)
os.register_at_fork(after_in_child=_forget_parent_jobs)
