"""Comparing the pool types on one resource's history."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from memferry.errors import OutOfMemory
from memferry.memory.buckets import BucketPool
from memferry.memory.recipes import POOL_TYPES
from memferry.memory.resource import Resource
from memferry.memory.trace_format import FREE
from memferry.traces.replay import Script, VirtualMemory, play
from memferry.traces.trace import History

MOST_TIMED_RUNS = 5
CAPACITY_STEP = 1.005
SPARE_STEPS = 900_000  # for runs that only refine a figure, and that a long trace goes without
CRITERIA = ("smallest_capacity_bytes", "peak_reserved_bytes", "seconds")

Builder = Callable[[int | None], tuple[Resource, Resource]]


@dataclass(frozen=True)
class Result:
    """How one pool type did. The time leaves out the upstream, where a driver would take much of it."""

    pool: str
    seconds: float
    peak_reserved_bytes: int
    smallest_capacity_bytes: int
    upstream_allocations: int

    def ranks(self, results: list["Result"]) -> dict[str, int]:
        """Its place by each criterion, from 1. Equals share a place."""
        return {
            name: 1 + sum(getattr(other, name) < getattr(self, name) for other in results)
            for name in CRITERIA
        }


def script_of(history: History) -> Script:
    """Requests that failed are left out: what would have followed them is unknown."""
    actions, addresses, sizes, streams = (
        history.records[field][history.moves] for field in ("action", "address", "nbytes", "stream")
    )
    return Script.from_events(actions == FREE, addresses, sizes * (actions != FREE), streams)


def rank_pools(script: Script, kind: str = "device") -> list[Result]:
    """A result for each pool type, the best first."""
    results = [_try_pool(script, name, partial(_build, make, kind)) for name, make in POOL_TYPES.items()]
    return sorted(results, key=lambda result: [getattr(result, name) for name in CRITERIA])


def _build(make: Callable[..., Resource], kind: str, capacity_bytes: int | None) -> tuple[Resource, Resource]:
    """A pool, and the virtual memory under it."""
    memory = VirtualMemory(capacity_bytes, kind)
    pool = make(memory)
    if isinstance(pool, BucketPool):
        pool.reserve_bytes = 0  # it would measure this machine's memory
    return pool, memory


def _try_pool(script: Script, name: str, build: Builder) -> Result:
    times = []
    for _ in range(min(1 + SPARE_STEPS // max(len(script), 1), MOST_TIMED_RUNS)):
        pool, memory = build(None)
        outcome = play(script, pool)
        if not outcome.completed:
            raise OutOfMemory("the trace needs more memory than can be addressed")
        times.append(outcome.seconds)
    stats = memory.stats()
    capacity_bytes = _smallest_capacity(script, build, stats.peak_reserved_bytes)
    return Result(name, min(times), stats.peak_reserved_bytes, capacity_bytes, stats.total_buffers)


def _smallest_capacity(script: Script, build: Builder, ample_bytes: int) -> int:
    """All pools are tried on the same ladder of capacities, so that equals come out equal."""
    if not ample_bytes:
        return 0

    def fits(capacity_bytes: int) -> bool:
        return bool(play(script, build(capacity_bytes)[0]).completed)

    rungs = math.ceil(math.log(ample_bytes / script.peak_bytes, CAPACITY_STEP))
    ladder = [math.ceil(script.peak_bytes * CAPACITY_STEP**rung) for rung in range(rungs)]
    first = bisect.bisect(ladder, False, key=fits)
    # A tighter pool cuts other slabs, and may fit where a roomier one did not.
    below = ladder[max(first - 1 - SPARE_STEPS // len(script), 0) : max(first - 1, 0)]
    return next(filter(fits, below), [*ladder, ample_bytes][first])
