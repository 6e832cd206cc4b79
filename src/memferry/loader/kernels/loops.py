# mypy: no-warn-return-any
"""The kernels of programs.py, for the CPU device. Each call does the rows or batches [first, last)."""

from typing import Any

import cython
from cython.cimports.libc.math import INFINITY, NAN, fabs, floor, ilogb, isnan, ldexp, rint, signbit
from cython.cimports.libc.stdint import int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.memferry.loader.kernels.loops import Batch, Bits, Column, Target
from cython.cimports.memferry.loader.mixing import bits_for, mix, permute

from memferry.loader.kernels import records

SIGNED = cython.declare(int64_t, records.SIGNED)
FLOAT = cython.declare(int64_t, records.FLOAT)
BRAIN_FLOAT = cython.declare(int64_t, records.BRAIN_FLOAT)


def _load(address: int, index: int, size: int) -> int:
    if size == 8:
        return cython.cast(cython.pointer[uint64_t], address)[index]
    if size == 4:
        return cython.cast(cython.pointer[uint32_t], address)[index]
    if size == 2:
        return cython.cast(cython.pointer[uint16_t], address)[index]
    if size == 1:
        return cython.cast(cython.pointer[uint8_t], address)[index]
    return cython.cast(cython.pointer[uint8_t], address)[index >> 3] >> (index & 7) & 1


def _store(address: int, index: int, size: int, bits: int) -> None:
    if size == 8:
        cython.cast(cython.pointer[uint64_t], address)[index] = bits
    elif size == 4:
        cython.cast(cython.pointer[uint32_t], address)[index] = bits
    elif size == 2:
        cython.cast(cython.pointer[uint16_t], address)[index] = bits
    else:
        cython.cast(cython.pointer[uint8_t], address)[index] = bits


def _row_address(places: int, slabs: int, row: int, row_bytes: int) -> int:
    """0 for a row that is left out."""
    if not places:
        return _load(slabs, 0, 8) + row * row_bytes
    place = cython.cast(int64_t, _load(places, row, 8))
    return 0 if place < 0 else _load(slabs, place >> 32, 8) + cython.cast(uint32_t, place) * row_bytes


def _real_of(bits: int, size: int) -> float:
    number = cython.declare(Bits)
    number.whole = bits
    if size != 2:
        return number.real if size == 8 else number.single
    exponent, fraction = cython.cast(cython.int, bits >> 10 & 31), cython.cast(cython.int, bits & 1023)
    if exponent == 31:
        number.real = NAN if fraction else INFINITY
    else:
        number.real = ldexp(fraction + 1024, exponent - 25) if exponent else ldexp(fraction, -24)
    return -number.real if bits >> 15 else number.real


def _float_bits(real: float, target: Any) -> int:
    number = cython.declare(Bits)
    number.real = real
    if target.size == 8:
        return number.whole
    if target.size == 4 or target.kind == BRAIN_FLOAT:
        number.whole = 0
        number.single = real
        if target.size == 4:
            return number.whole
        return 0x7FC0 if isnan(real) else (number.whole + 0x7FFF + (number.whole >> 16 & 1)) >> 16
    sign = cython.declare(uint64_t, 0x8000 if signbit(real) else 0)
    if not fabs(real) < 65520:
        return 0x7E00 if isnan(real) else sign | 0x7C00
    exponent = cython.declare(cython.int, max(ilogb(real), -14))
    return sign | ((exponent + 14) * 1024 + cython.cast(cython.int, rint(ldexp(fabs(real), 10 - exponent))))


def _convert(bits: int, column: Any, target: Any) -> int:
    whole = cython.declare(int64_t, bits)
    real = cython.declare(cython.double, bits)
    fits = cython.declare(cython.bint, whole >= 0)
    if column.kind == SIGNED:
        whole = cython.cast(int64_t, bits << (64 - 8 * column.size)) >> (64 - 8 * column.size)
        real, fits = whole, True
    elif column.kind == FLOAT:
        real = _real_of(bits, column.size)
        fits = -ldexp(1, 63) <= real < ldexp(1, 63) and real == floor(real)
        whole = cython.cast(int64_t, real) if fits else 0
    if target.kind >= FLOAT:
        return _float_bits(real, target)
    if target.buckets:
        return mix(whole) % cython.cast(uint64_t, target.buckets)
    if not (fits and target.low <= whole <= target.high):
        column.fault = 1
    return whole + column.bias


def place_rows(
    first: int, last: int, places: int, rows: int, key: int, shift: int, limit: int, slab_rows: int
) -> None:
    position = cython.declare(int64_t)
    slab = cython.declare(int64_t, 0)
    with cython.nogil:
        bits = bits_for(rows)
        for row in range(first, last):
            position = shift + (row if key < 0 else cython.cast(int64_t, permute(row, rows, bits, key)))
            if not 0 <= position < limit:
                _store(places, row, 8, -1)
                continue
            if key >= 0 or not 0 <= position - slab * slab_rows < slab_rows:  # dividing is slow
                slab = position // slab_rows
            _store(places, row, 8, slab << 32 | position - slab * slab_rows)


def place_cells(
    first: int,
    last: int,
    columns: int,
    width: int,
    rows: int,
    places: int,
    slabs: int,
    kind: int,
    size: int,
    low: int,
    high: int,
    buckets: int,
    converts: int,
) -> None:
    target = cython.declare(Target, Target(kind, size, low, high, buckets))
    with cython.nogil:
        column = cython.cast(cython.pointer[Column], columns)
        if width == 1 and not (column.validity or column.converts):
            _copy_rows(first, last, column.values, places, slabs, size)
            return
        for row in range(first, last):
            address = _row_address(places, slabs, row, width * size)
            for cell in range(width if address else 0):
                column = cython.cast(cython.pointer[Column], columns) + cell
                bits = _load(column.values, row, column.size)
                if column.validity and not _load(column.validity, row, 0):
                    bits = column.fill
                elif column.converts:
                    bits = _convert(bits, column, cython.address(target))
                _store(address, cell, size, bits)


def _copy_rows(row: int, last: int, values: int, places: int, slabs: int, size: int) -> None:
    """Rows that stay together are copied together."""
    end = cython.declare(int64_t)
    while row < last:
        address, end = _row_address(places, slabs, row, size), row + 1 if places else last
        while address and end < last and _load(places, end, 8) == _load(places, row, 8) + (end - row):
            end += 1
        if end > row + 1:
            _copy(address, values + row * size, (end - row) * size)
        elif address:
            _store(address, 0, size, _load(values, row, size))
        row = end


def place_lists(
    first: int,
    last: int,
    values: int,
    validity: int,
    offsets: int,
    offset_size: int,
    list_size: int,
    width: int,
    rows: int,
    places: int,
    slabs: int,
    size: int,
    pad: int,
) -> None:
    start = cython.declare(int64_t)
    length = cython.declare(int64_t)
    with cython.nogil:
        for row in range(first, last):
            address = _row_address(places, slabs, row, width * size)
            if not address:
                continue
            start, length = row * list_size, list_size
            if offsets:
                start = _load(offsets, row, offset_size)
                length = _load(offsets, row + 1, offset_size) - start
            length = 0 if validity and not _load(validity, row, 0) else min(length, width)
            _copy(address, values + start * size, length * size)
            for cell in range(length, width):
                _store(address, cell, size, pad)


def number_runs(first: int, last: int, batches: int, offset_size: int) -> None:
    with cython.nogil:
        for index in range(first, last):
            batch = cython.cast(cython.pointer[Batch], batches) + index
            for row in range(batch.rows):
                _store(batch.offsets, row, offset_size, batch.total)
                batch.total += _load(batch.runs, 2 * row + 1, 8) - _load(batch.runs, 2 * row, 8)


def copy_runs(first: int, last: int, batches: int, offset_size: int, size: int, programs_each: int) -> None:
    with cython.nogil:
        for index in range(first, last):
            batch = cython.cast(cython.pointer[Batch], batches) + index
            for row in range(batch.rows):
                start, end = _load(batch.runs, 2 * row, 8), _load(batch.runs, 2 * row + 1, 8)
                _copy(
                    batch.values + _load(batch.offsets, row, offset_size) * size,
                    start * size,
                    (end - start) * size,
                )


def _copy(target: int, source: int, nbytes: int) -> None:
    if nbytes:
        memcpy(cython.cast(cython.p_void, target), cython.cast(cython.p_void, source), nbytes)
