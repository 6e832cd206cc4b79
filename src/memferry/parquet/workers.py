"""Python threads, for the calls that wait for a remote file or that pyarrow runs without the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from memferry.system.limits import cpu_share

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_REQUESTS = 32


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], *, remote: bool) -> list[Result]:
    """The results in order. After a failure or Ctrl-C, what has not started is dropped."""
    if len(items) < 2:
        return [work(item) for item in items]
    threads = ThreadPoolExecutor(REMOTE_REQUESTS if remote else cpu_share(), "memferry-parquet")
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(cancel_futures=True)
