"""How much memory the parts of a program allocate."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.memferry.memory.statistics import Counts

from memferry.memory.adaptors import Adaptor
from memferry.memory.resource import Resource
from memferry.sizes import format_size

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Usage:
    """What all the finished scopes of one name allocated."""

    calls: int
    peak_bytes: int  # of the worst call
    total_bytes: int
    buffers: int


@cython.no_gc_clear
@cython.cclass
class Statistics(Adaptor):
    """Counts what passes through it, in all and within named scopes."""

    _open: cython.pointer
    _usage: dict[str, list[int]]

    def __init__(self, upstream: Resource) -> None:
        self.wrap(upstream)
        self._usage = {}

    def count_more(self, nbytes: int, taken: bool) -> None:
        counts = self._open
        while counts:
            counts.net_bytes += cython.cast(int64_t, nbytes) * (1 if taken else -1)
            counts.peak_bytes = max(counts.peak_bytes, counts.net_bytes)
            counts.total_bytes += nbytes * taken
            counts.buffers += taken
            counts = counts.next

    def scope(self, name: Any = None) -> Any:
        """Count within a `with` block or, as a decorator, within each call of a function.

        Scopes nest: each sees what the inner ones, and other threads, allocate while it is open. A
        decorated function's name is the default `name`.
        """
        return Scope(self, None)(name) if callable(name) else Scope(self, name)

    def usage(self) -> dict[str, Usage]:
        """The finished scopes that have a name, the highest peak first."""
        usages = [(name, Usage(*totals)) for name, totals in list(self._usage.items())]
        return dict(sorted(usages, key=lambda item: -item[1].peak_bytes))

    def report(self) -> str:
        """`usage` as a table."""
        lines = [f"{'calls':>7} {'peak':>11} {'total':>11} {'buffers':>9}  scope"]
        for name, usage in self.usage().items():
            peak, total = format_size(usage.peak_bytes), format_size(usage.total_bytes)
            lines.append(f"{usage.calls:>7} {peak:>11} {total:>11} {usage.buffers:>9}  {name}")
        return "\n".join(lines)


@cython.no_gc_clear
@cython.cclass
class Scope:
    """The counts since a `with` block began."""

    _statistics: Statistics
    name: str | None
    _counts: Counts
    _entered: bool

    def __init__(self, statistics: Statistics, name: str | None) -> None:
        self._statistics, self.name = statistics, name

    @property
    def net_bytes(self) -> int:
        """Allocated less freed. Freeing older buffers can make it negative."""
        return self._counts.net_bytes

    @property
    def peak_bytes(self) -> int:
        """The most that `net_bytes` has been."""
        return self._counts.peak_bytes

    @property
    def total_bytes(self) -> int:
        return self._counts.total_bytes

    @property
    def buffers(self) -> int:
        return self._counts.buffers

    def __enter__(self) -> Scope:
        if self._entered:
            raise RuntimeError("the scope is open already")
        self._entered = True
        self._statistics.lock_counts()
        self._counts = Counts(0, 0, 0, 0, self._statistics._open)
        self._statistics._open = cython.address(self._counts)
        self._statistics.unlock_counts()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._leave()
        if self.name is not None:
            # No Python code runs between reading and writing, so no other thread gets in between.
            totals = self._statistics._usage.setdefault(self.name, [0, 0, 0, 0])
            totals[0] += 1
            totals[1] = max(totals[1], self.peak_bytes)
            totals[2] += self.total_bytes
            totals[3] += self.buffers

    def __dealloc__(self) -> None:
        self._leave()

    def _leave(self) -> None:
        if not self._entered:
            return
        self._entered = False
        self._statistics.lock_counts()
        link = cython.address(self._statistics._open)
        while link[0] != cython.address(self._counts):
            link = cython.address(link[0].next)
        link[0] = self._counts.next
        self._statistics.unlock_counts()

    def __call__(self, function: Function) -> Any:
        return _scoped(function, functools.partial(Scope, self._statistics, self.name or _name_of(function)))


def _name_of(function: Any) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"


def _scoped(function: Any, new_scope: Callable[[], Scope]) -> Any:
    async def coroutine(*arguments: Any, **options: Any) -> Any:
        with new_scope():
            return await function(*arguments, **options)

    def generator(*arguments: Any, **options: Any) -> Any:
        with new_scope():
            return (yield from function(*arguments, **options))

    def plain(*arguments: Any, **options: Any) -> Any:
        with new_scope():
            return function(*arguments, **options)

    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(coroutine)
    return functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else plain)
