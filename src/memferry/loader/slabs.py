"""Slabs: one or more whole batches, with an allocation for each of their arrays."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from memferry.arrays.dtypes import DType
from memferry.arrays.view import View, row_major_strides
from memferry.backends.device import Stream
from memferry.loader import for_jax
from memferry.loader.frameworks import framework_named
from memferry.transfer.api import copy


@dataclass
class Part:
    """One array of a slab, and how much of its first axis each batch has."""

    view: View
    sizes: list[int]


@dataclass
class Slab:
    start: int  # positions in the rank's share
    stop: int
    sizes: list[int]
    parts: dict[str, list[Part]] = field(default_factory=dict)  # for a ragged output, values and offsets

    def all_parts(self) -> list[Part]:
        return [part for parts in self.parts.values() for part in parts]


class Maker:
    """Makes a framework's arrays on one of our streams, and cuts them into batches."""

    def __init__(self, framework: str | None, stream: Stream, usual_sizes: list[int] | None = None) -> None:
        """`usual_sizes` are those of a slab that comes so often that JAX should compile its split."""
        self._name, self.stream, self._usual_sizes = framework, stream, usual_sizes
        # JAX's arrays are immutable, so they are ours until they are cut.
        self.framework = framework_named(None if framework == "jax" else framework)

    def allocating(self) -> Any:
        """The context for `allocate`."""
        return self.framework.allocating_on(self.stream) or nullcontext()

    def allocate(self, shape: tuple[int, ...], dtype: DType, sizes: list[int]) -> Part:
        strides = row_major_strides(shape, dtype.itemsize)
        return Part(self.framework.allocate(shape, strides, dtype, self.stream), sizes)

    def take_over(self, slabs: Iterable[Slab]) -> None:
        """Move slabs that were filled on another device."""
        parts = [part for slab in slabs for part in slab.all_parts()]
        with self.allocating():
            moved = [self.allocate(part.view.shape, part.view.dtype, part.sizes).view for part in parts]
        copy(moved, [part.view for part in parts]).wait()
        for part, view in zip(parts, moved, strict=True):
            part.view = view

    def hand_over(self, slab: Slab, consumer: Stream, *, first: bool) -> None:
        for part in slab.all_parts():
            self.framework.hand_over(part.view, consumer, first)

    def batches(self, slab: Slab) -> Iterator[dict[str, Any]]:
        values = [
            self._cut(parts[0]) if len(parts) == 1 else zip(*map(self._cut, parts), strict=True)
            for parts in slab.parts.values()
        ]
        names = list(slab.parts)
        return (dict(zip(names, batch)) for batch in zip(*values))  # noqa: B905 - this runs for every batch

    def _cut(self, part: Part) -> Any:
        whole = part.view.owner
        if len(part.sizes) == 1:
            pieces = [whole]
        elif self._name == "jax" and part.sizes == self._usual_sizes:
            return for_jax.split(whole, part.sizes)
        elif self._name == "torch":
            # Ordinary views share a version: changing one batch in place would spoil another's backward pass.
            pieces = whole.unsafe_split_with_sizes(part.sizes)
        else:
            pieces = [whole[start:stop] for start, stop in pairwise(accumulate(part.sizes, initial=0))]
        return map(for_jax.imported, pieces) if self._name == "jax" else pieces
