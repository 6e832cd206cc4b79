"""Starting, timing and pausing threads that run without the GIL."""

import cython
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import ThreadMain
from cython.cimports.posix.signal import sigfillset, sigprocmask, sigset_t
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

SIG_SETMASK = cython.declare(cython.int, 2)


def now_ns() -> int:
    time = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(time))
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


def nap(duration_ns: int) -> None:
    time = cython.declare(timespec)
    time.tv_sec = 0
    time.tv_nsec = duration_ns
    nanosleep(cython.address(time), cython.NULL)


def back_off(idle_since_ns: int) -> None:
    """Pause between two polls: spin at first, then yield, then sleep for a small share of the wait so far."""
    idle_ns = now_ns() - idle_since_ns
    if idle_ns < 15_000:
        native.relax()
    elif idle_ns < 1_500_000:
        native.sched_yield()
    else:
        nap(min(idle_ns // 64, 250_000))


def doze(idle_since_ns: int) -> None:
    """Sleep between a background thread's rounds. A ring holds over half a millisecond of copying."""
    nap(min(max((now_ns() - idle_since_ns) // 32, 20_000), 200_000))


def holds_gil() -> bool:
    state = native.PyGILState_GetThisThreadState()
    return state != cython.NULL and state == native.PyThreadState_GetUnchecked()


def release_gil() -> cython.p_void:
    """Let go of the GIL, if this thread holds it, before something slow. No lock of ours may be held."""
    return native.PyEval_SaveThread() if holds_gil() else cython.NULL


def restore_gil(state: cython.p_void) -> None:
    if state:
        native.PyEval_RestoreThread(state)


def spawn(main: ThreadMain, argument: cython.p_void, name: cython.p_const_char) -> bool:
    """Start a detached thread. It blocks all signals, so that Ctrl-C reaches one of Python's threads."""
    thread = cython.declare(native.pthread_t)
    blocked = cython.declare(sigset_t)
    previous = cython.declare(sigset_t)
    sigfillset(cython.address(blocked))
    sigprocmask(SIG_SETMASK, cython.address(blocked), cython.address(previous))
    failure = native.pthread_create(cython.address(thread), cython.NULL, main, argument)
    sigprocmask(SIG_SETMASK, cython.address(previous), cython.NULL)
    if not failure:
        native.pthread_setname_np(thread, name)
        native.pthread_detach(thread)
    return not failure
