"""NumPy's arrays on our pool, beside its own allocator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import Contender, Row, race, require_equal
from memferry.sizes import KiB, MiB, format_size

NUMPY_BYTES = (64, KiB, 16 * KiB, 32 * KiB, 256 * KiB, MiB, 8 * MiB, 64 * MiB, 256 * MiB)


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
