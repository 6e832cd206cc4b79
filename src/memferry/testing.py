"""Help for tests that must force a race instead of sleeping for it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from memferry.backends.device import Stream
from memferry.memory.pool import Pool
from memferry.memory.sources import PinnedMemory

_flag_pools: dict[object, Pool] = {}
_flags: list[object] = []


@contextmanager
def paused(stream: Stream, *, timeout_s: float = 10.0) -> Iterator[None]:
    """Nothing that is queued on `stream` within the block starts before the block ends.

    If the block itself waits for the stream, the pause is lifted after `timeout_s` and it fails.
    """
    # Flags are never reused, as the stream may read one long after it was raised.
    flag = _flag_pools.setdefault(stream.device, Pool(PinnedMemory(stream.device))).allocate(4)
    _flags.append(flag)
    word = flag.view().cast("I")
    word[0] = 0
    timed_out = threading.Event()

    def lift() -> None:
        timed_out.set()
        word[0] = 1

    stream._wait_for_flag(flag.ptr)
    watchdog = threading.Timer(timeout_s, lift)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()
        word[0] = 1
    if timed_out.is_set():
        raise TimeoutError("the block waited for the stream that it had paused")
