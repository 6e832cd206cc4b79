"""The cases of `memferry bench alloc` for waste and for NumPy's arrays."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench import trainings
from memferry.cli.bench.measure import Contender, Row, race, require_equal
from memferry.memory.recipes import parse
from memferry.sizes import KiB, MiB, format_size
from memferry.traces.replay import play

NUMPY_BYTES = (64, KiB, 16 * KiB, 32 * KiB, 256 * KiB, MiB, 8 * MiB, 64 * MiB, 256 * MiB)


def waste(torch: Any, device: mf.Device) -> Iterator[Row]:
    for name in trainings.TRAININGS:
        recording = trainings.record(torch, name)
        used_bytes = recording.peak_used_bytes
        for label, pool in (
            ("Pool", mf.Pool(mf.DriverPool(device))),
            ("default pool", parse("device", "pool").build(device)),
        ):
            if not play(recording.script, pool).completed:
                raise mf.OutOfMemory(f"the {name} training's allocations do not fit")
            stats = pool.stats()
            require_equal(stats.peak_bytes, used_bytes)
            pool.trim()
            case = f"Waste, {label}, {name} training that uses {format_size(used_bytes)}"
            theirs = recording.peak_reserved_bytes - used_bytes
            yield Row(case, "B", stats.peak_reserved_bytes - used_bytes, "PyTorch", theirs, 2)


def numpy_arrays(largest_bytes: int) -> Iterator[Row]:
    for nbytes in NUMPY_BYTES:
        if nbytes <= largest_bytes:
            values = np.random.default_rng(0).random(nbytes // 4, np.float32)
            for name, work in (
                ("a * a + a", _temporaries),
                ("zeros, filled", _zeros),
                ("empty, untouched", _empty),
            ):
                times = race(
                    {label: _within(context, partial(work, values), nbytes) for label, context in _CONTEXTS},
                    7,
                )
                yield Row(
                    f"NumPy, {name}, {format_size(nbytes)}",
                    "s",
                    times["ours"],
                    "its own",
                    times["own"],
                    1 / 1.05,
                )


_CONTEXTS: tuple[tuple[str, Callable[[], AbstractContextManager[Any]]], ...] = (
    ("ours", mf.numpy_allocator),
    ("own", nullcontext),
)


def _temporaries(values: Any) -> Any:
    return values * values + values


def _empty(values: Any) -> Any:
    return np.empty(values.shape, values.dtype).shape


def _zeros(values: Any) -> Any:
    result = np.zeros(values.shape, values.dtype)
    result += values
    return result


def _within(
    context: Callable[[], AbstractContextManager[Any]], work: "partial[Any]", nbytes: int
) -> Contender:
    repeats = 2000 if work.func is _empty else min(max(8 * MiB // nbytes, 1), 2000)

    def call(_: None) -> None:
        with context():
            for _repeat in range(repeats):
                work()  # freeing the result is part of an allocator's work

    def check(_: None) -> None:
        with context():
            result = work()
        require_equal(result, work())

    return Contender(call, lambda: None, check, repeats)
