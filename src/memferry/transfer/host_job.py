"""Bytes that need no staging and no stream: between files, host arrays and a CPU device's."""

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import PATIENCE_NS, now_ns
from cython.cimports.memferry.transfer.cargo import UP

from memferry.system.lanes import Task, size_lanes
from memferry.transfer.cargo import Cargo

PIECE_BYTES = cython.declare(cython.size_t, 4 << 20)


@cython.no_gc
@cython.cclass
class HostJob(Task):
    cargo: Cargo

    def released_pieces(self) -> int:
        return (self.cargo.nbytes + PIECE_BYTES - 1) // PIECE_BYTES

    def run_piece(self, piece: int) -> None:
        start = piece * PIECE_BYTES
        self.cargo.move(start, min(PIECE_BYTES, self.cargo.nbytes - start), cython.NULL, False)

    def _work_a_while(self) -> bool:
        """True once no piece is left."""
        started_ns = now_ns()
        while self.lend_a_hand():
            if now_ns() - started_ns > PATIENCE_NS:
                return False
        return True


def run_on_host(cargo: Cargo) -> int:
    """Block, without the GIL, until the cargo is moved. Ctrl-C interrupts this."""
    cargo.pack()
    job = cython.declare(HostJob, HostJob.__new__(HostJob))
    job.cargo = cargo
    finished = cython.declare(cython.bint, False)
    # Writes to the page cache take turns at the file's lock, so more threads would only keep lanes waiting.
    if cargo.direction == UP and cargo.nbytes > PIECE_BYTES:
        size_lanes()  # there may be no device that has done so
        job.post(False)
    try:
        while not finished:
            PyErr_CheckSignals()
            cargo.report(native.load64(cython.address(job.cursor)) * PIECE_BYTES)
            with cython.nogil:
                finished = job._work_a_while()
    finally:
        with cython.nogil:
            job.withdraw()
    cargo.check_files()
    return cargo.report(cargo.nbytes)
