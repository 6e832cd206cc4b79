# mypy: no-warn-return-any, allow-untyped-decorators
"""The shuffles and the hashes.

Saved states and trained embeddings depend on every bit of these, so they use no library's and never change.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.libc.stdint import int64_t, uint8_t, uint64_t

GOLDEN = cython.declare(uint64_t, 0x9E3779B97F4A7C15)
FIRST_FACTOR = cython.declare(uint64_t, 0xBF58476D1CE4E5B9)
SECOND_FACTOR = cython.declare(uint64_t, 0x94D049BB133111EB)
FNV_BASIS = cython.declare(uint64_t, 0xCBF29CE484222325)
FNV_PRIME = cython.declare(uint64_t, 0x100000001B3)
ONE = cython.declare(uint64_t, 1)


def mix(value: int) -> int:
    """One step of SplitMix64."""
    value += GOLDEN
    value = (value ^ (value >> 30)) * FIRST_FACTOR
    value = (value ^ (value >> 27)) * SECOND_FACTOR
    return value ^ (value >> 31)


def key_of(*parts: int) -> int:
    """A key that differs for each sequence of parts. It fits a signed 64-bit argument."""
    key = cython.declare(uint64_t, 0)
    for part in parts:
        key = mix(key ^ cython.cast(uint64_t, part & 0xFFFFFFFFFFFFFFFF))
    return key >> 1


def bits_for(count: int) -> int:
    """At least 8: narrower halves would make some orders of a few rows likelier than others."""
    bits = cython.declare(cython.int, 8)
    while ONE << bits < count:
        bits += 1
    return bits


def permute(index: int, count: int, bits: int, key: int) -> int:
    """Where a shuffle of `count` things puts one: a Feistel network, repeated until it lands in range."""
    low_bits = cython.declare(cython.int, bits // 2)
    low_mask = cython.declare(uint64_t, (ONE << low_bits) - 1)
    high_mask = cython.declare(uint64_t, (ONE << (bits - low_bits)) - 1)
    turn = cython.declare(uint64_t)
    while True:
        for turn in range(0, 6, 2):
            index ^= (mix(key + (turn << 48) + (index & low_mask)) & high_mask) << low_bits
            index ^= mix(key + ((turn + 1) << 48) + (index >> low_bits)) & low_mask
        if index < count:
            return index


@cython.boundscheck(False)
def permuted_into(count: int, key: int, start: int, stop: int) -> Any:
    """For each of `count` things, whether the shuffle puts it in [start, stop)."""
    chosen = np.empty(count, np.uint8)
    flags = cython.declare(uint8_t[::1], chosen)
    bits = bits_for(count)
    with cython.nogil:
        for index in range(count):
            flags[index] = start <= cython.cast(int64_t, permute(index, count, bits, key)) < stop
    return chosen.view(bool)


def spread_order(count: int, key: int) -> Any:
    """A random order of `count` things, any stretch of which is drawn evenly from their whole range.

    It alternates between two halves, within each between its halves, and so on. The key picks the first.
    """
    result = np.empty(count, np.int64)
    order = cython.declare(int64_t[::1], result)
    start = cython.declare(uint64_t)
    size = cython.declare(uint64_t)
    turn = cython.declare(uint64_t)
    for index in range(count):
        start, size, turn = 0, count, index
        while size > 1:
            half = (size + 1 - (turn & 1)) // 2
            if (mix(key + (start << 32) + size) ^ turn) & 1:
                start += size - half
            size, turn = half, turn >> 1
        order[index] = start
    return result


@cython.boundscheck(False)
def hash_integers(values: Any) -> Any:
    result = np.empty(len(values), np.uint64)
    hashes = cython.declare(uint64_t[::1], result)
    with cython.nogil:
        for index in range(len(values)):
            hashes[index] = mix(values[index])
    return result


@cython.boundscheck(False)
def hash_strings(offsets: Any, data: Any) -> Any:
    """FNV-1a of each string's bytes, then mixed, as its low bits are weak."""
    result = np.empty(len(offsets) - 1, np.uint64)
    hashes = cython.declare(uint64_t[::1], result)
    at = cython.declare(int64_t)
    with cython.nogil:
        for index in range(len(hashes)):
            state = FNV_BASIS
            for at in range(offsets[index], offsets[index + 1]):
                state = (state ^ data[at]) * FNV_PRIME
            hashes[index] = mix(state)
    return result
