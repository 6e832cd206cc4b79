"""Running a generator in a thread, a bounded way ahead of the loop that takes its items."""

import atexit
import contextlib
import contextvars
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue
from typing import Any

from memferry.backends.device import Device, Event, Stream
from memferry.loader.waits import StageClock, Tally

TRAINING = "training"  # the stage in which the thread waits for the device to finish with earlier batches
# A source may block for good. A thread that outlasts this ends when its call returns.
PATIENCE_S = 2.0

_END = object()
_running: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()


class _Stopped(BaseException):
    """Unwinds the generator of a pass that nobody waits for."""


class ReadAhead:
    """One pass. `produce` calls `await_room` before it takes memory for an item, and names its stages."""

    def __init__(
        self,
        produce: Callable[["ReadAhead"], Generator[Any, None, None]],
        device: Device,
        depth: int,
        tally: Tally,
    ) -> None:
        self._device, self._tally, self._pid = device, tally, os.getpid()
        self._clock = StageClock(TRAINING)
        self._items: SimpleQueue[Any] = SimpleQueue()
        self._rooms: SimpleQueue[Event | None] = SimpleQueue()
        self._errors: list[BaseException] = []
        self._free_rooms = depth
        self.is_stopped = self._has_delivered = False
        # With the caller's context, `mf.using` reaches the thread.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, produce),
            name="memferry-ahead",
            daemon=True,
        )

    def enter(self, stage: str) -> None:
        if self.is_stopped:
            raise _Stopped
        self._clock.enter(stage)

    def await_room(self) -> None:
        """Until the loop has moved on, and its device too: Python can be many steps ahead of that."""
        self.enter(TRAINING)
        if self._free_rooms:
            self._free_rooms -= 1
        elif (passed := self._rooms.get()) is not None:
            passed.synchronize()

    def items(self, loop_stream: Callable[[Device], Stream]) -> Generator[Any, None, None]:
        """`loop_stream` gives the stream of the loop's work. Closing the generator stops the thread."""
        _running.add(self)
        try:
            self._thread.start()
            while (held := [self._take()])[0] is not _END:
                # The CPU itself uses a CPU device's batches, so there the loop is never ahead of its device.
                self._rooms.put(None if self._device.kind == "cpu" else loop_stream(self._device).record())
                yield held.pop()
        finally:
            self.stop(PATIENCE_S)

    def stop(self, patience_s: float | None) -> None:
        self.is_stopped = True
        self._rooms.put(None)
        # A garbage collection may run in the thread itself, or so late in the exit that no thread can end.
        can_end = self._thread is not threading.current_thread() and not sys.is_finalizing()
        if can_end and self._thread.is_alive():
            self._thread.join(patience_s)
        self._drop_items()
        self._items.put(_END)  # for a loop that is waiting in another thread

    def _take(self) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("this pass over the batches began before a fork; start a new one in the child")
        before = self._clock.totals() if self._items.empty() else None
        item = _END if self.is_stopped else self._items.get()
        if self.is_stopped:
            raise RuntimeError("this pass over the batches was ended by a newer one, or by load_state_dict()")
        if before is not None and item is not _END:
            self._tally.count_wait(before, self._clock.totals(), is_first=not self._has_delivered)
        self._has_delivered = True
        if item is _END and self._errors:
            raise self._errors.pop()
        return item

    def _run(self, produce: Callable[["ReadAhead"], Generator[Any, None, None]]) -> None:
        try:
            with _working_on(self._device), contextlib.closing(produce(self)) as made:
                for item in made:
                    self._items.put(item)
                    del item
        except _Stopped:
            pass
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or they would hold device memory
            self._errors.append(error)
        if self.is_stopped:
            self._drop_items()
        self._items.put(_END)

    def _drop_items(self) -> None:
        with contextlib.suppress(Empty):
            while True:
                self._items.get_nowait()


def _working_on(device: Device) -> contextlib.AbstractContextManager[Any]:
    if device.kind != "cuda":
        return contextlib.nullcontext()
    from memferry.backends.cuda_kernels import inside

    return inside(device.index)


@atexit.register
def _stop_all() -> None:
    """A thread that is still in the driver or in pyarrow would crash the interpreter's exit."""
    for ahead in list(_running):
        ahead.stop(5 * PATIENCE_S)
