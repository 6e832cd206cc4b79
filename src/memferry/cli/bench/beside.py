"""Timing calls while another thread works."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from memferry.cli.bench.measure import Row

WINDOW_S = 1.0


@contextmanager
def repeating(action: Callable[[], object]) -> Iterator[list[float]]:
    """Run `action` over and over in another thread. Yields the list of how long each call took."""
    stop, times = threading.Event(), list[float]()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(_time_calls, action, stop.is_set, times)
        try:
            yield times
        finally:
            stop.set()
            running.result()


def _time_calls(action: Callable[[], object], is_over: Callable[[], bool], times: list[float]) -> list[float]:
    while not times or not is_over():
        started = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - started)
        del result
    return times


def time_window(action: Callable[[], object]) -> list[float]:
    deadline = time.perf_counter() + WINDOW_S
    return _time_calls(action, lambda: time.perf_counter() > deadline, [])


def p99(times: list[float]) -> float:
    return float(np.percentile(times, 99))


def launcher(torch: Any) -> Callable[[], object]:
    launch = partial(torch.zeros(1, device="cuda").add_, 1)
    launch()
    return launch


def launches_beside(
    torch: Any,
    action: Callable[[], object],
    case: str,
    share: float,
    counts: Callable[[], bool] = lambda: True,
) -> tuple[list[Row], float]:
    """The p99 of the launches that count, their rate, and what `action` takes."""
    launch, counted = launcher(torch), list[bool]()

    def noted() -> None:
        counted.append(counts())
        launch()

    idle = time_window(noted)
    counted.clear()
    with repeating(action) as calls:
        started, before = time.perf_counter(), len(calls)
        busy = list(compress(time_window(noted), counted))
        action_s = (time.perf_counter() - started) / max(len(calls) - before, 1)
    rate = Row(f"{case}, rate", "/s", len(busy) / sum(busy), "idle", len(idle) / sum(idle), share)
    return [Row(f"{case}, p99", "s", p99(busy), "limit", 100e-6, 1), rate], action_s
