"""Timing, checking and comparing."""

import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import numpy as np

import memferry as mf
from memferry.sizes import format_size

ROUNDS = 3
ROUND_S = 0.03


class Result(Protocol):
    """A line of a benchmark's table."""

    COLUMNS: ClassVar[tuple[str, ...]]
    CAPTION: ClassVar[str]

    def cells(self) -> list[str]: ...

    def as_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Row:
    """One comparison."""

    COLUMNS: ClassVar[tuple[str, ...]] = ("Case", "memferry", "Against", "Its figure", "Ratio", "Target")
    CAPTION: ClassVar[str] = "A ratio above 1 is in memferry's favour."

    case: str
    unit: Literal["s", "B", "/s", ""]
    ours: float
    against: str
    theirs: float
    target: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.unit == "/s" else self.theirs / max(self.ours, 1e-12)

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ratio >= self.target

    def cells(self) -> list[str]:
        verdict = (
            "" if self.target is None else f"{self.target:.3g} {'[green]met' if self.met else '[red]missed'}"
        )
        ours, theirs = figure(self.ours, self.unit), figure(self.theirs, self.unit)
        return [self.case, ours, self.against, theirs, f"{self.ratio:.2f}", verdict]

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "ratio": self.ratio, "met": self.met}


Case = Callable[[], Iterable[Result]]


def figure(value: float, unit: str) -> str:
    if unit == "B":
        return format_size(int(value))
    if unit in ("/s", ""):
        return f"{value:,.0f}{unit}"
    scale, name = next(
        (step for step in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= step[0]), (1e-9, "ns")
    )
    return f"{value / scale:.3g} {name}" if value / scale < 100 else f"{value / scale:.0f} {name}"


@dataclass(frozen=True)
class Contender:
    """`call` alone is timed. It gets what `prepare` returns."""

    call: Callable[[Any], Any]
    prepare: Callable[[], Any]
    check: Callable[[Any], None] = lambda result: None
    repeats: int = 1  # how often one call does the work


def race(contenders: Mapping[str, Contender], rounds: int = 0, round_s: float = 0) -> dict[str, float]:
    """Median seconds for each. They take turns, so that a change in the machine's load meets them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    round_s = round_s or ROUND_S
    for contender in contenders.values():
        contender.check(contender.call(contender.prepare()))
    for _ in range(rounds or ROUNDS):
        for name, contender in contenders.items():
            call, deadline, calls = contender.call, time.perf_counter() + round_s, 0
            # Slow calls get one sample a round, quick ones at least five.
            while time.perf_counter() < deadline + (5 * round_s if calls < 5 else 0):
                argument = contender.prepare()
                started = time.perf_counter()
                result = call(argument)
                samples[name].append((time.perf_counter() - started) / contender.repeats)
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


def require_torch(device: mf.Device) -> Any:
    """For a benchmark that cannot do without."""
    if device.kind == "vulkan":
        raise ValueError(f"this benchmark needs PyTorch, which cannot use {device}")
    if (torch := installed("torch") if device.kind == "cpu" else gpu_torch(device)) is None:
        raise ImportError(f"this benchmark needs a PyTorch for {device}: install memferry's [torch] extra")
    return torch


def torch_on(device: mf.Device) -> Any:
    """PyTorch, if it can use `device`."""
    torch = installed("torch")
    is_usable = torch and (device.kind == "cpu" or (device.kind == "cuda" and torch.cuda.is_available()))
    return torch if is_usable else None


def torch_name(device: mf.Device) -> str:
    return "cpu" if device.kind == "cpu" else device.name


def gpu_cupy(device: mf.Device) -> Any:
    """CuPy, set to `device`, if it can use that."""
    cupy = installed("cupy") if device.kind == "cuda" else None
    if cupy is not None:
        cupy.cuda.Device(device.index).use()
    return cupy


def jax_on(device: mf.Device) -> Any:
    """JAX, if it runs on that kind of device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    backend = {"cuda": "gpu", "cpu": "cpu"}.get(device.kind)
    jax = installed("jax") if backend else None
    return jax if jax is not None and jax.default_backend() == backend else None
