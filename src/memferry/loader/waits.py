"""Counting how long the training loop waited, and for what."""

import time
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class FeedStats:
    """Totals over every pass so far."""

    batches: int
    """Delivered."""
    startup_s: float
    """Spent waiting for the first batch of each pass."""
    waits: int
    """How often a later batch was not ready."""
    waited_s: float
    """Spent waiting for those."""
    waited_on: dict[str, float]
    """That time, by the stage that the background thread was in."""


class StageClock:
    """The time that one thread has spent in each stage. Any thread may read it."""

    def __init__(self, stage: str) -> None:
        self._now: tuple[str, float, dict[str, float]] = (stage, time.perf_counter(), {})

    def enter(self, stage: str) -> None:
        self._now = (stage, time.perf_counter(), self.totals())

    def totals(self) -> dict[str, float]:
        stage, since, earlier = self._now
        return {**earlier, stage: earlier.get(stage, 0.0) + time.perf_counter() - since}


class Tally:
    def __init__(self, stages: Iterable[str]) -> None:
        self.batches = self._waits = 0
        self._startup_s = 0.0
        self.waited_on = dict.fromkeys(stages, 0.0)

    def count_wait(self, before: dict[str, float], after: dict[str, float], *, is_first: bool) -> None:
        spent = {stage: max(total - before.get(stage, 0.0), 0.0) for stage, total in after.items()}
        if is_first:
            self._startup_s += sum(spent.values())
            return
        self._waits += 1
        for stage, seconds in spent.items():
            self.waited_on[stage] += seconds

    def stats(self) -> FeedStats:
        waited_on = dict(self.waited_on)
        return FeedStats(self.batches, self._startup_s, self._waits, sum(waited_on.values()), waited_on)
