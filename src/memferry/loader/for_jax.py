"""Cutting a slab into JAX arrays. They cannot be views, and importing one takes JAX about 50 µs."""

import sys
from collections.abc import Iterable
from typing import Any

from memferry.arrays.array import Array
from memferry.loader.frameworks import framework_named
from memferry.transfer.api import to_device

# XLA takes a second for each array to compile a split into this many parts, which only a long epoch repays.
MOST_SLAB_BATCHES, FEWEST_BATCHES_TO_SPLIT = 64, 4096
_ALIGNMENT = 256  # of XLA's own arrays, on which its kernels may rely


def imported(array: Array) -> Any:
    if array.ptr % _ALIGNMENT:
        return to_device(array, array.device, framework="jax")
    return framework_named("jax").finish(array)


def split(slab: Array, sizes: list[int]) -> Iterable[Any]:
    """One import and one call for all the batches. It is compiled for each shape."""
    pieces: Iterable[Any] = sys.modules["jax"].lax.split(imported(slab), sizes)
    return pieces
