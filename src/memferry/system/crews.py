"""Python threads that run calls for a thread in which Ctrl-C may come at any point.

`concurrent.futures` takes its locks in interpreted code, where Ctrl-C can leave one held, and the next call
and the exit then hang. A `SimpleQueue` and a `Guarded` lock have no such gap.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from memferry.system.guards import Guarded

_crews: "weakref.WeakValueDictionary[int, Crew]" = weakref.WeakValueDictionary()
_is_exiting = False


class Task[Result]:
    def __init__(self, call: Callable[[], Result]) -> None:
        self._call: Callable[[], Result] | None = call
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._ending: SimpleQueue[None] = SimpleQueue()
        self.is_queued = False

    def cancel(self) -> None:
        """It will not start any more."""
        self._call = None

    def run(self) -> None:
        try:
            if (call := self._call) is not None:
                self._results.append(call())
        except BaseException as error:
            self._errors.append(error)
        self._ending.put(None)

    def result(self) -> Result:
        """Only once, and not after `cancel`. A task that no thread could take runs now."""
        if not self.is_queued:
            self.run()
        self._ending.get()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


class Crew:
    """Up to `size` threads, which start as they are needed and last until they are dismissed."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.RLock()  # a signal's handler may start a task
        self._unfinished = 0
        self._is_dismissed = False
        _crews[id(self)] = self

    def start[Result](self, call: Callable[[], Result]) -> Task[Result]:
        task = Task(call)
        with Guarded(self._lock):
            if self._is_dismissed or _is_exiting:
                return task
            if len(self._threads) < min(self._unfinished + 1, self._size):
                self._hire()
            if self._threads:
                self._unfinished += 1
                task.is_queued = True
                self._tasks.put(task.run)
        return task

    def dismiss(self, *, wait: bool) -> None:
        """The threads end once they have run what is queued."""
        with Guarded(self._lock):
            self._is_dismissed = True
            self._tasks.put(None)
        for thread in list(self._threads) if wait else ():
            if thread is not threading.current_thread():  # a garbage collection may run in any
                thread.join()

    def _hire(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"{self._name}_{len(self._threads)}", daemon=True)
        with suppress(RuntimeError):  # no thread can be had
            thread.start()
            self._threads.add(thread)

    def _serve(self) -> None:
        self._threads.add(threading.current_thread())  # Ctrl-C may have cut `_hire` short
        while run := self._tasks.get():
            run()
            del run
            with Guarded(self._lock):
                self._unfinished -= 1
        self._tasks.put(None)


@atexit.register
def _dismiss_all() -> None:
    """A thread that is still in pyarrow would crash the interpreter's exit."""
    global _is_exiting
    _is_exiting = True
    for reference in _crews.valuerefs():
        if (crew := reference()) is not None:
            crew.dismiss(wait=True)


os.register_at_fork(after_in_child=_crews.clear)
