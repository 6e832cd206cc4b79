"""Saves that go on after their call has returned. Those to one file land in the order of the calls."""

import logging
import os
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial

from memferry.system.guards import Guarded
from memferry.system.limits import available_bytes

Work = list[Callable[[], None]]  # in a list, so that its snapshot can be dropped before a waiter goes on


class Landing(futures.Future[None]):
    """Asking and waiting spare the future's own lock, which Ctrl-C can leave held for good."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # so that a cancelled `await` cannot cancel it
        self._is_over = False
        self._failure: BaseException | None = None
        self._under_way = threading.Lock()
        self._under_way.acquire()

    def done(self) -> bool:
        return self._is_over

    def wait(self) -> None:
        if not self._is_over:
            with Guarded(self._under_way):
                pass

    def result(self, timeout: float | None = None) -> None:
        self.wait()
        if self._failure is not None:
            raise self._failure

    def end(self, failure: BaseException | None) -> None:
        self._failure, self._is_over = failure, True
        self._under_way.release()
        if failure is None:
            self.set_result(None)
        else:
            self.set_exception(failure)


_newest: dict[str, Landing] = {}
_lock = threading.RLock()  # a signal's handler may save


def is_busy() -> bool:
    return bool(_newest)


def wait_for(key: str) -> None:
    """Block until the saves to one file, or to the files in one folder, have landed or failed."""
    for file, future in _newest.copy().items():
        if key in (file, os.path.dirname(file)):
            future.wait()


def make_room(nbytes: int) -> None:
    """Snapshots pile up where the disk is slower than the caller, so wait before memory runs out."""
    if _newest and 2 * nbytes > available_bytes():
        for future in list(_newest.values()):
            future.wait()


def start(key: str, work: Callable[[], None], name: str) -> Landing:
    future, unclaimed, previous = Landing(), [work], None
    try:
        with Guarded(_lock):
            previous, _newest[key] = _newest.get(key), future
        _launch(partial(_run, key, previous, future, unclaimed, name))
    except BaseException:
        # After Ctrl-C the thread may have started or not. If not, later calls must not wait for it.
        if _claim(unclaimed):
            if previous is None:
                _settle(key, future, None)
            else:
                previous.add_done_callback(lambda _: _settle(key, future, None))
        raise
    return future


def _launch(run: Callable[[], None]) -> None:
    if threading.main_thread().is_alive():
        with suppress(RuntimeError):  # no thread can be had
            # Python waits for such a thread before it exits, unless it is exiting already.
            threading.Thread(target=run, name="memferry-save", daemon=False).start()
            return
    run()


def _claim(unclaimed: Work) -> Work:
    """Only one thread gets the work."""
    try:
        return [unclaimed.pop()]
    except IndexError:
        return []


def _run(key: str, previous: Landing | None, future: Landing, unclaimed: Work, name: str) -> None:
    if not (work := _claim(unclaimed)):
        return
    failure = None
    try:
        if previous is not None:
            previous.wait()
        work.pop()()
    except BaseException as error:
        logging.getLogger("memferry").error("saving %s failed: %s", name, str(error))
        traceback.clear_frames(error.__traceback__)
        failure = error
    _settle(key, future, failure)


def _settle(key: str, future: Landing, failure: BaseException | None) -> None:
    with Guarded(_lock):
        if _newest.get(key) is future:
            del _newest[key]
    future.end(failure)


def _forget_parent_saves() -> None:
    global _lock
    _lock = threading.RLock()
    _newest.clear()


os.register_at_fork(after_in_child=_forget_parent_saves)
