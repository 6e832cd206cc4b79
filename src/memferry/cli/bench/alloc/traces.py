"""The case of `memferry bench alloc` that times `memferry replay` and `memferry report`."""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import memferry as mf
from memferry.cli.bench.churn import LIVE_BLOCKS
from memferry.cli.bench.measure import Row
from memferry.sizes import KiB
from memferry.traces.replay import Script, VirtualMemory, play


def _churn(events: int) -> Script:
    """Blocks on four streams, log-uniform from 256 B to 16 MiB, replaced at random."""
    random = np.random.default_rng(0)
    slots = random.integers(0, LIVE_BLOCKS, events // 2)
    sizes = np.exp2(random.uniform(8, 24, len(slots))).astype(int)
    is_free = np.tile([True, False], len(slots))
    return Script.from_events(is_free, slots.repeat(2), sizes.repeat(2), slots.repeat(2) % 4)


def _command_seconds(*arguments: str | Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "memferry", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def replay_and_report(largest_bytes: int) -> Iterator[Row]:
    """The commands are timed whole, with Python's start."""
    events = min(1_000_000, 2 * max(largest_bytes // (2 * KiB), 1))
    with tempfile.TemporaryDirectory() as folder:
        trace, page = Path(folder, "churn.trace"), Path(folder, "churn.html")
        with mf.Recorder(mf.Pool(VirtualMemory()), trace) as recorder:
            play(_churn(events), recorder)
        yield Row(f"Replay {events:,} events", "s", _command_seconds("replay", trace), "limit", 10, 1)
        if importlib.util.find_spec("matplotlib"):
            seconds = _command_seconds("report", trace, "-o", page)
            yield Row(f"Report {events:,} events", "s", seconds, "limit", 10, 1)
            yield Row(f"Report {events:,} events, size", "B", page.stat().st_size, "limit", 5_000_000, 1)
