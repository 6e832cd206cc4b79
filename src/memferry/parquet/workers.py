"""Python threads, for the calls that wait for a remote file or that pyarrow runs without the GIL.

They last from call to call, as pyarrow's allocator keeps memory for each thread and a new one must fault its
own in.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from memferry.system.crews import Crew, Task
from memferry.system.limits import cpu_share

REMOTE_REQUESTS = 32
_NAME = "memferry-parquet"

_crews: dict[tuple[bool, int], Crew] = {}
_users: set[object] = set()


def _crew(remote: bool) -> Crew:
    key = remote, len(os.sched_getaffinity(0))
    return _crews.get(key) or _crews.setdefault(key, Crew(REMOTE_REQUESTS if remote else cpu_share(), _NAME))


def dismiss() -> None:
    """Wait for the threads to end, unless a read is using them. A later read starts new ones."""
    for key in list(_crews):
        if not _users and (crew := _crews.pop(key, None)):
            crew.dismiss(wait=True)


@contextmanager
def under_way[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], *, remote: bool, light: bool = False
) -> Iterator[Iterator[Result]]:
    """Start the work, and give its results in order. What has not started when the block ends is dropped.

    Local items that are `light` run in the caller: threads would lose more to the GIL than they gain.
    """
    # A worker that waited for others might be waiting for itself.
    if len(items) < 2 or (light and not remote) or threading.current_thread().name.startswith(f"{_NAME}_"):
        yield map(work, items)
        return
    tasks: deque[Task[Result]] = deque()
    user = object()
    try:
        _users.add(user)
        crew = _crew(remote)
        tasks.extend(crew.start(partial(work, item)) for item in items)
        yield (tasks.popleft().result() for _ in items)
    finally:
        _users.discard(user)
        for task in tasks:
            task.cancel()


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], *, remote: bool, light: bool = False
) -> list[Result]:
    with under_way(work, items, remote=remote, light=light) as results:
        return list(results)


os.register_at_fork(after_in_child=_crews.clear)
os.register_at_fork(after_in_child=_users.clear)
