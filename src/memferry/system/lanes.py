"""The lanes: persistent threads that share out the pieces of posted tasks, without the GIL.

A lane never calls a driver. A stream may be waiting for a lane while another thread holds the driver's
lock and waits for that stream, so a lane that needed the lock would close the circle.
"""

import os

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memset
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import nap, now_ns, spawn

from memferry.system.limits import lane_count

# Longer than the gap between two chunks or two calls in a loop, as waking a lane takes about 50 us.
SPIN_NS = cython.declare(int64_t, 200_000)

Board = cython.struct(
    mutex=native.pthread_mutex_t,
    wakeup=native.pthread_cond_t,
    first=cython.p_void,
    last=cython.p_void,
    started=cython.int,
    sleeping=cython.int,
    waking=cython.int,
)
board = cython.declare(Board)
wanted_lanes = cython.declare(cython.int, 0)


class Task:
    """Work in numbered pieces that any thread may run. Its owner withdraws it before dropping it."""

    cursor: int
    _lanes_inside: int
    _posted: bool

    def released_pieces(self) -> int:
        """How many pieces, counted from the first, may start by now."""
        return 0

    def run_piece(self, piece: int) -> None:
        pass

    def _claim(self) -> int:
        piece = native.load64(cython.address(self.cursor))
        while piece < self.released_pieces():
            if native.exchange64(cython.address(self.cursor), piece, piece + 1):
                return piece
            piece = native.load64(cython.address(self.cursor))
        return -1

    def lend_a_hand(self) -> bool:
        """Run one piece on the calling thread, if one is ready."""
        piece = self._claim()
        if piece >= 0:
            self.run_piece(piece)
        return piece >= 0

    def complete(self) -> None:
        """Run pieces until none is ready, and withdraw."""
        while self.lend_a_hand():
            pass
        self.withdraw()

    def post(self, urgent: bool) -> bool:
        """Offer the task to the lanes, ahead of the others if `urgent`. False if no lane could be started."""
        if self._posted:
            return True
        me = cython.cast(cython.p_void, self)
        native.lock(cython.address(board.mutex))
        while board.started < max(wanted_lanes, 1) and spawn(_lane_main, cython.NULL, "memferry-lane"):
            board.started += 1
        self._previous = cython.NULL if urgent else board.last
        self._next = board.first if urgent else cython.NULL
        if self._previous:
            cython.cast(Task, self._previous)._next = me
        else:
            board.first = me
        if self._next:
            cython.cast(Task, self._next)._previous = me
        else:
            board.last = me
        self._posted = True
        if board.sleeping == board.started:
            _wake(1)
        native.unlock(cython.address(board.mutex))
        return board.started > 0

    def withdraw(self) -> None:
        """Take the task off the board and wait for the pieces that lanes have in hand."""
        if not self._posted:
            return
        native.lock(cython.address(board.mutex))
        if self._previous:
            cython.cast(Task, self._previous)._next = self._next
        else:
            board.first = self._next
        if self._next:
            cython.cast(Task, self._next)._previous = self._previous
        else:
            board.last = self._previous
        self._posted = False
        native.unlock(cython.address(board.mutex))
        while native.load32(cython.address(self._lanes_inside)):
            native.sched_yield()


def _wake(count: int) -> None:
    while count > 0 and board.sleeping > 0 and board.started - board.sleeping < max(wanted_lanes, 1):
        board.sleeping -= 1
        board.waking += 1
        native.pthread_cond_signal(cython.address(board.wakeup))
        count -= 1


def _run_one() -> bool:
    if native.lock_is_taken(cython.address(board.mutex)):
        return False
    piece = cython.declare(int64_t, -1)
    task = board.first
    while task:
        piece = cython.cast(Task, task)._claim()
        if piece >= 0:
            native.add32(cython.address(cython.cast(Task, task)._lanes_inside), 1)
            # Lanes wake each other while work is left over, which spares the caller that cost.
            backlog = cython.cast(int64_t, cython.cast(Task, task).released_pieces()) - piece - 1
            _wake(min(2, backlog - (board.started - board.sleeping)))
            break
        task = cython.cast(Task, task)._next
    native.unlock(cython.address(board.mutex))
    if piece >= 0:
        cython.cast(Task, task).run_piece(piece)
        native.add32(cython.address(cython.cast(Task, task)._lanes_inside), -1)
    return piece >= 0


def _rest(idle_since_ns: int) -> None:
    """Sleep until woken, unless this is the last lane awake and a task may still become ready."""
    native.lock(cython.address(board.mutex))
    keeps_watch = cython.declare(
        cython.bint, board.first != cython.NULL and board.sleeping == board.started - 1
    )
    if not keeps_watch:
        board.sleeping += 1
        while not board.waking:
            native.pthread_cond_wait(cython.address(board.wakeup), cython.address(board.mutex))
        board.waking -= 1
    native.unlock(cython.address(board.mutex))
    if keeps_watch:
        nap(min((now_ns() - idle_since_ns) // 64, 250_000))


def _lane_main(unused: cython.p_void) -> cython.p_void:
    idle_since_ns = now_ns()
    while True:
        if _run_one():
            idle_since_ns = now_ns()
        elif now_ns() - idle_since_ns < SPIN_NS:
            native.sched_yield()
        else:
            _rest(idle_since_ns)


def size_lanes() -> int:
    """Follow the settings and the CPUs that the process may use now. Threads start on first use."""
    global wanted_lanes
    wanted_lanes = lane_count()
    return wanted_lanes


def _forget_parent_threads() -> None:
    memset(cython.address(board), 0, cython.sizeof(board))


os.register_at_fork(after_in_child=_forget_parent_threads)
