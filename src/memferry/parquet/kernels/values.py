"""Putting each page's values, nulls and list offsets into their column."""

import triton
import triton.language as tl

from memferry.kernels.addresses import pointer, store
from memferry.parquet.kernels.access import (
    COLUMN_WORDS,
    PAGE_WORDS,
    any_of,
    get,
    get32,
    little_endian,
    place_of,
    record,
    report,
)
from memferry.parquet.kernels.encodings import expand_deltas, expand_runs
from memferry.parquet.kernels.levels import is_kept, load_levels

TILE = tl.constexpr(512)  # pyarrow's longest bit-packed run has 504 values
FILL_TILE = tl.constexpr(2048)

# Parquet's numbers for the encodings.
RLE = tl.constexpr(3)
DELTA = tl.constexpr(5)
DICTIONARY = tl.constexpr(8)
SPLIT = tl.constexpr(9)

JULIAN_DAY_OF_1970 = tl.constexpr(2_440_588)
DAY_NS = tl.constexpr(86_400 * 10**9)


@triton.jit
def _set_bits(address, count):
    words = tl.where(address != 0, (count >> 5) + 1, 0)
    done = tl.program_id(1).to(tl.int64) * FILL_TILE
    while done < words:
        at = done + tl.arange(0, FILL_TILE)
        tl.store(pointer(address, tl.int32) + at, -1, at < words)
        done += tl.num_programs(1) * FILL_TILE


@triton.jit
def fill_bitmaps(columns):
    """Bitmaps start full, so that a page with no nulls need not touch them."""
    column = record(columns, tl.program_id(0), COLUMN_WORDS)
    _set_bits(get(column, "slot_validity"), get(column, "slot_capacity"))
    _set_bits(get(column, "list_validity"), get(column, "row_capacity"))
    _set_bits(tl.where(get(column, "width") == 0, get(column, "data"), 0), get(column, "slot_capacity"))


@triton.jit
def _clear_bits(address, first, rank, placed, count, cleared):
    """Of the `count` bits from `first` on, which the `placed` entries own in turn, clear some.

    Pages share words, so this subtracts atomically: from each word, the running sum at its end less that at
    its start.
    """
    words = pointer(address, tl.int32) + (first >> 5)
    bit = (first & 31).to(tl.int32) + rank
    weights = tl.where(placed & cleared, 1 << (bit & 31), 0)
    sums = tl.cumsum(weights, 0)
    ends_word = placed & ((bit & 31) == 31)
    tl.atomic_add(words + (bit >> 5), -sums, placed & (ends_word | (rank == count - 1)), sem="relaxed")
    tl.atomic_add(words + (bit >> 5) + 1, sums, ends_word & (rank < count - 1), sem="relaxed")


@triton.jit
def _expand_values(page, values, nbytes, expanded):
    """Make every value of the page reachable by its number. False if they are damaged."""
    data, encoding = pointer(values, tl.uint8), get32(page, "encoding")
    present, stored_width = get32(page, "present"), get32(page, "stored_width")
    needed = tl.where(stored_width == 0, (present + 7) >> 3, present.to(tl.int64) * stored_width)
    is_sound = tl.where(encoding == SPLIT, needed == nbytes, needed <= nbytes)
    if (encoding == DICTIONARY) | (encoding == RLE):
        # Indices start with their width, and booleans with their length.
        start = tl.where(encoding == RLE, 4, 1)
        prefix = little_endian(data, 1, start, start <= nbytes, 4, tl.int32)
        width, length = tl.where(encoding == RLE, 1, prefix), tl.where(encoding == RLE, prefix, nbytes - 1)
        is_sound = (length >= 0) & (length <= nbytes - start) & (width <= 32)
        if is_sound:
            is_sound = expand_runs(data + start, length, width, present, pointer(expanded, tl.int32), 4, TILE)
    elif encoding == DELTA:
        is_sound = expand_deltas(data, nbytes, stored_width, present, pointer(expanded, tl.int64))
    tl.debug_barrier()
    return is_sound


@triton.jit
def _fetch(page, base, values, expanded, number, wanted):
    """The values with these numbers as 64 bits each, and which had an index out of range."""
    encoding, width = get32(page, "encoding"), get32(page, "stored_width")
    stray = number < 0
    if (encoding == DICTIONARY) | (encoding == RLE):
        number = tl.load(pointer(expanded, tl.int32) + number, wanted, other=0)
        stray = wanted & (
            (number < 0) | (number >= tl.where(encoding == RLE, 2, get32(page, "dictionary_count")))
        )
        wanted &= ~stray
        values = base + get(page, "dictionary")
    elif encoding == DELTA:
        values, width = expanded, tl.full((), 8, tl.int32)
    data = pointer(values, tl.uint8)
    if encoding == RLE:
        found = number.to(tl.int64)
    elif width == 0:
        found = ((tl.load(data + (number >> 3), wanted, other=0).to(tl.int32) >> (number & 7)) & 1).to(
            tl.int64
        )
    elif (width == 8) & (encoding != SPLIT) & ((values & 7) == 0):
        found = tl.load(pointer(values, tl.int64) + number, wanted, other=0)
    elif (width == 4) & (encoding != SPLIT) & ((values & 3) == 0):
        found = tl.load(pointer(values, tl.int32) + number, wanted, other=0).to(tl.int64)
    else:
        first = data + number * tl.where(encoding == SPLIT, 1, width)
        stride = tl.where(encoding == SPLIT, get32(page, "present"), 1)
        found = little_endian(first, stride, width, wanted, 4, tl.uint32).to(tl.int64)
        if width > 4:
            found |= little_endian(first + 4 * stride, stride, 4, wanted, 4, tl.uint32).to(tl.int64) << 32
        if width == 12:
            day = little_endian(first + 8, 1, 4, wanted, 4, tl.uint32).to(tl.int64)
            # pyarrow takes day 0 for a blank. It is 0 too where no value is wanted.
            found = tl.where(day != 0, found + (day - JULIAN_DAY_OF_1970) * DAY_NS, 0)
    return found, stray


@triton.jit
def _place_slots(column, first, rank, placed, count, found):
    if get(column, "width") == 0:
        _clear_bits(get(column, "data"), first, rank, placed, count, found == 0)
    else:
        store(get(column, "data"), first + rank, get32(column, "width"), found, placed)


@triton.jit
def _mark_nulls(column, bitmap: tl.constexpr, total: tl.constexpr, first, rank, placed, count, is_null):
    nulls = tl.sum((placed & is_null).to(tl.int32), 0)
    if nulls > 0:
        if get(column, bitmap) != 0:
            _clear_bits(get(column, bitmap), first, rank, placed, count, is_null)
        tl.atomic_add(column + place_of(total), nulls.to(tl.int64), sem="relaxed")


@triton.jit
def _number_both(low, high):
    """For two sets of flags, with one scan: how many come before each entry, and how many there are."""
    both = low.to(tl.int32) | (high.to(tl.int32) << 16)
    before, total = tl.cumsum(both, 0) - both, tl.sum(both, 0)
    return before & 0xFFFF, total & 0xFFFF, before >> 16, total >> 16


@triton.jit
def _place_dense(page, column, base, values, expanded):
    """A page with no nulls, lists or filter."""
    count, rank = get32(page, "count"), tl.arange(0, TILE)
    strays = rank < 0
    done = tl.zeros((), tl.int32)
    while done < count:
        live = rank < count - done
        found, stray = _fetch(page, base, values, expanded, done + rank, live)
        _place_slots(
            column, get(page, "first_kept_slot") + done, rank, live, tl.minimum(count - done, TILE), found
        )
        strays |= stray
        done += TILE
    if any_of(strays):
        report(column, get(page, "group"), "index")


@triton.jit
def _place_sparse(page, column, base, scratch, values, expanded):
    value_level, slot_level, list_size = (
        get32(page, "value_level"),
        get32(page, "slot_level"),
        get(column, "list_size"),
    )
    row = get(page, "first_row") - get(page, "group_start")
    next_row, next_slot = get(page, "first_kept_row"), get(page, "first_kept_slot")
    next_value = tl.zeros((), tl.int32)
    lane = tl.arange(0, TILE)
    strays, orphans, misfits = lane < 0, lane < 0, lane < 0
    done = tl.zeros((), tl.int32)
    while done < get32(page, "count"):
        live, repetition, definition = load_levels(page, scratch, done + lane)
        starts, present = live & (repetition == 0), live & (definition == value_level)
        rows_before, rows, values_before, value_count = _number_both(starts, present)
        own_row = row + (rows_before - repetition)
        orphans |= live & (own_row < 0)
        kept = is_kept(page, base, own_row, live)
        is_row, is_slot = kept & starts, kept & (definition >= slot_level)
        row_rank, row_count, slot_rank, slot_count = _number_both(is_row, is_slot)
        found, stray = _fetch(page, base, values, expanded, next_value + values_before, kept & present)
        strays |= stray
        _place_slots(column, next_slot, slot_rank, is_slot, slot_count, found)
        _mark_nulls(
            column, "slot_validity", "null_slots", next_slot, slot_rank, is_slot, slot_count, ~present
        )
        if list_size >= 0:
            misfits |= is_row & (~is_slot | (next_slot + slot_rank != (next_row + row_rank) * list_size))
        elif slot_level > 0:
            offset_width = get32(column, "offset_width")
            store(get(column, "offsets"), next_row + row_rank, offset_width, next_slot + slot_rank, is_row)
            is_null = definition < slot_level - 1
            _mark_nulls(column, "list_validity", "null_lists", next_row, row_rank, is_row, row_count, is_null)
        row += rows
        next_value += value_count
        next_row += row_count
        next_slot += slot_count
        done += TILE
    if (get(page, "is_last") != 0) & (get(column, "offsets") != 0):
        store(
            get(column, "offsets"),
            next_row + lane,
            get32(column, "offset_width"),
            next_slot + lane,
            lane == 0,
        )
    if any_of(strays):
        report(column, get(page, "group"), "index")
    if any_of(orphans):
        report(column, get(page, "group"), "levels")
    if any_of(misfits):
        report(column, get(page, "group"), "list size")


@triton.jit
def place_values(pages, columns, base, scratch):
    page = record(pages, tl.program_id(0), PAGE_WORDS)
    column, group = record(columns, get(page, "column"), COLUMN_WORDS), get(page, "group")
    start = get32(page, "values_start")
    if start < 0:
        return
    row = get(page, "first_row") - get(page, "group_start")
    is_in_group = (row >= 0) & (row + get(page, "rows") <= get(page, "group_rows"))
    if ~is_in_group | (get(page, "first_kept_row") + get(page, "kept_rows") > get(column, "row_capacity")):
        report(column, group, "rows")
        return
    if get(page, "first_kept_slot") + get(page, "kept_slots") > get(column, "slot_capacity"):
        report(column, group, "list size")
        return
    values, expanded = base + get(page, "body") + start, scratch + get(page, "value_scratch")
    is_sound = get(page, "present") == 0
    if ~is_sound:
        is_sound = _expand_values(page, values, get32(page, "body_bytes") - start, expanded)
    if ~is_sound:
        report(column, group, "values")
    elif (
        (get(page, "slot_level") == 0)
        & (get(page, "mask") < 0)
        & (get(page, "present") == get(page, "count"))
    ):
        _place_dense(page, column, base, values, expanded)
    else:
        _place_sparse(page, column, base, scratch, values, expanded)
