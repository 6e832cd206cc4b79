"""Timing, checking and comparing."""

import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

import memferry as mf

ROUNDS = 3
ROUND_S = 0.03


@dataclass(frozen=True)
class Row:
    """One comparison. A ratio above 1 is in memferry's favour."""

    case: str
    unit: Literal["s", "B", "/s"]
    ours: float
    against: str
    theirs: float
    target: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.unit == "/s" else self.theirs / self.ours

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ratio >= self.target


Case = Callable[[], Iterable[Row]]


@dataclass(frozen=True)
class Contender:
    """`call` alone is timed. It gets what `prepare` returns."""

    call: Callable[[Any], Any]
    prepare: Callable[[], Any]
    check: Callable[[Any], None] = lambda result: None


def race(contenders: Mapping[str, Contender], rounds: int = 0) -> dict[str, float]:
    """Median seconds for each. They take turns, so that a change in the machine's load meets them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender.check(contender.call(contender.prepare()))
    for _ in range(rounds or ROUNDS):
        for name, contender in contenders.items():
            call, deadline, calls = contender.call, time.perf_counter() + ROUND_S, 0
            # Slow calls get one sample a round, quick ones at least five.
            while time.perf_counter() < deadline + (5 * ROUND_S if calls < 5 else 0):
                argument = contender.prepare()
                started = time.perf_counter()
                result = call(argument)
                samples[name].append(time.perf_counter() - started)
                del result
                calls += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def against_fastest(case: str, ours: float, peers: Mapping[str, float], target: float | None) -> list[Row]:
    """No row if no peer is installed."""
    fastest = min(peers, key=peers.__getitem__, default=None)
    return [] if fastest is None else [Row(case, "s", ours, fastest, peers[fastest], target, dict(peers))]


def random_bytes(nbytes: int, seed: int = 0) -> np.ndarray[Any, Any]:
    return np.random.default_rng(seed).integers(0, 2**64, nbytes // 8 + 1, np.uint64).view(np.uint8)[:nbytes]


def require_equal(actual: Any, expected: Any) -> None:
    if not np.array_equal(actual, expected):
        raise mf.Error("the bytes that arrived differ from those that were sent")


def installed(name: str) -> Any:
    """A peer library, or None."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def gpu_torch(device: mf.Device) -> Any:
    """PyTorch, set to `device`, if it can use that."""
    torch = installed("torch") if device.kind == "cuda" else None
    if torch is None or not torch.cuda.is_available():
        return None
    torch.cuda.set_device(device.index)
    return torch


def gpu_cupy(device: mf.Device) -> Any:
    """CuPy, set to `device`, if it can use that."""
    cupy = installed("cupy") if device.kind == "cuda" else None
    if cupy is not None:
        cupy.cuda.Device(device.index).use()
    return cupy
