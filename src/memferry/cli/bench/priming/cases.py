"""The cases of `memferry bench priming`."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

import memferry as mf
from memferry.cli.bench import trainings
from memferry.cli.bench.measure import Case, figure, gpu_torch
from memferry.sizes import KiB, format_size
from memferry.traces.replay import Script, play

PROCESSES = 8
REPEATS = 3


@dataclass(frozen=True)
class Trial:
    """Seconds for each phase with a new driver pool that keeps what it is given."""

    COLUMNS: ClassVar[tuple[str, ...]] = (
        "Workload",
        "Primed with",
        "Start-up",
        "First allocation",
        "First round",
        "Second round",
        "Total",
        "Peak held",
    )
    CAPTION: ClassVar[str] = "A round allocates every block and frees it. A CPU device has no pool to prime."

    workload: str
    prime_bytes: int
    start_up_s: float = 0
    first_allocation_s: float = 0
    first_round_s: float = 0
    second_round_s: float = 0
    peak_held_bytes: int = 0
    out_of_memory: int = 0  # processes

    def cells(self) -> list[str]:
        total_s = self.start_up_s + self.first_round_s + self.second_round_s
        times = (self.start_up_s, self.first_allocation_s, self.first_round_s, self.second_round_s, total_s)
        failures = f" ({self.out_of_memory} ran out of memory)" if self.out_of_memory else ""
        prime = format_size(self.prime_bytes) if self.prime_bytes else "nothing"
        return [
            self.workload + failures,
            prime,
            *(figure(each, "s") for each in times),
            format_size(self.peak_held_bytes),
        ]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    primes = [0, *(min(largest_bytes * factor, device.total_bytes // 2) for factor in (1, 8, 32))]
    found: dict[str, Case] = {}
    for name, sizes in _workloads(largest_bytes).items():
        found[name] = partial(_alone, device, name, partial(_one_round, sizes), primes)
    if torch := gpu_torch(device):
        name = "transformer training"
        found[name] = partial(
            _alone, device, name, lambda: trainings.record(torch, "transformer").script, primes
        )
    found["eight processes"] = partial(_sharing, device, _workloads(largest_bytes)["mixed"], primes)
    return found


def _workloads(largest_bytes: int) -> dict[str, list[int]]:
    mixed = np.exp2(np.random.default_rng(0).uniform(8, np.log2(largest_bytes // 4), 200))
    return {
        "few large": [largest_bytes] * 8,
        "many small": [max(largest_bytes // (16 * KiB), 256)] * 5000,
        "mixed": mixed.astype(int).tolist(),
    }


def _one_round(sizes: list[int]) -> Script:
    blocks = np.arange(1, len(sizes) + 1, dtype=np.uint64)
    is_free = np.repeat([False, True], len(sizes))
    return Script.from_events(
        is_free, np.tile(blocks, 2), np.array(sizes * 2, np.uint64), np.tile(blocks * 0, 2)
    )


def _run(device: mf.Device, name: str, script: Script, prime_bytes: int) -> tuple[Trial, mf.Resource | None]:
    """Also returns the pool, which holds its memory for as long as it is kept."""
    free_bytes, started = device.free_bytes, time.perf_counter()
    try:
        pool = mf.DriverPool(device, prime=prime_bytes or None, release_threshold="100%", private=True)
        device.synchronize()
        ready = time.perf_counter()
        pool.allocate(256).close()
    except mf.OutOfMemory:
        return Trial(name, prime_bytes, out_of_memory=1), None
    first_s = time.perf_counter() - ready
    rounds = [play(script, pool) for _ in range(2)]
    held_bytes = max(free_bytes - device.free_bytes, pool.stats().peak_reserved_bytes)
    times = (ready - started, first_s, first_s + rounds[0].seconds, rounds[1].seconds)
    return Trial(name, prime_bytes, *times, held_bytes, int(not all(each.completed for each in rounds))), pool


def _median(name: str, trials: list[Trial], held_bytes: int) -> Trial:
    passed = [trial for trial in trials if not trial.out_of_memory] or trials
    phases = [
        (each.start_up_s, each.first_allocation_s, each.first_round_s, each.second_round_s) for each in passed
    ]
    start_up_s, first_s, first_round_s, second_round_s = map(statistics.median, zip(*phases, strict=True))
    failures = sum(trial.out_of_memory for trial in trials)
    return Trial(
        name, trials[0].prime_bytes, start_up_s, first_s, first_round_s, second_round_s, held_bytes, failures
    )


def _alone(device: mf.Device, name: str, make_script: Any, primes: list[int]) -> Iterator[Trial]:
    script = make_script()
    for prime_bytes in primes:
        trials = []
        for _ in range(REPEATS):
            trials.append(_run(device, name, script, prime_bytes)[0])
            device.synchronize()
        yield _median(name, trials, max(trial.peak_held_bytes for trial in trials))


def _sharing(device: mf.Device, sizes: list[int], primes: list[int]) -> Iterator[Trial]:
    """The processes start together, and keep their pools until all are done."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(PROCESSES, context) as processes:
        barrier = manager.Barrier(PROCESSES, timeout=120)
        for prime_bytes in primes:
            work = partial(_one_of_many, device.name, sizes, prime_bytes, barrier)
            results = [future.result() for future in [processes.submit(work) for _ in range(PROCESSES)]]
            held_bytes = max(held for _, held in results)
            yield _median(f"mixed, in {PROCESSES} processes", [trial for trial, _ in results], held_bytes)


def _one_of_many(device_name: str, sizes: list[int], prime_bytes: int, barrier: Any) -> tuple[Trial, int]:
    """The trial, and what all the processes hold together."""
    device, script = mf.device(device_name), _one_round(sizes)
    device.synchronize()
    barrier.wait()
    free_bytes = device.free_bytes
    barrier.wait()
    trial, pool = _run(device, "", script, prime_bytes)
    barrier.wait()
    held_bytes = max(free_bytes - device.free_bytes, 0)
    barrier.wait()
    del pool
    return trial, held_bytes
