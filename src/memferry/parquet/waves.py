"""Cutting the pages into waves, each of them one upload and one launch of every kernel.

On the device a wave is its decompressed pages, then at its *base* the parcel, and then scratch memory.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import calloc, free, malloc, qsort
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.memferry.parquet.kernels.records import BlockRecord, PageRecord
from cython.cimports.memferry.parquet.pages import (
    BYTE_STREAM_SPLIT,
    DATA_PAGE,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    SNAPPY,
    UNCOMPRESSED,
    ZSTD,
)
from cython.cimports.memferry.parquet.waves import Shape, Tables
from cython.cimports.memferry.system.native import round_up

from memferry.parquet.layout import Numbers
from memferry.parquet.origins import reach
from memferry.parquet.pages import PageIndex
from memferry.parquet.parcel import Parcel, can_check_crc, can_unzip

LARGEST_PAGE = cython.declare(int64_t, (1 << 30) - 1)  # in bytes and in values: the kernels count in 32 bits
MOST_PAGES = cython.declare(int64_t, 8192)  # in a wave
RECORD_BYTES = cython.declare(int64_t, 1024)  # a page's share of the tables, its header and its padding
INT32, INT64, INT96 = 1, 2, 3


def _larger_first(left: cython.p_void, right: cython.p_void) -> int:
    return (
        cython.cast(cython.pointer[BlockRecord], right).source_bytes
        - cython.cast(cython.pointer[BlockRecord], left).source_bytes
    )


def _write_blocks(target: cython.p_char, blocks: cython.pointer, count: int) -> None:
    """The largest take the longest, so they start first."""
    qsort(blocks, count, cython.sizeof(BlockRecord), _larger_first)
    memcpy(target, blocks, count * cython.sizeof(BlockRecord))


def _nvcomp_scratch(nbytes: int, count: int) -> int:
    """A little over what nvCOMP 6.0 asks for. This only sizes the waves."""
    return nbytes * 25 // 8 + count * 8192


def _is_packed(page: cython.pointer) -> bool:
    """Writers differ in what they store for a compressed page with no values."""
    return page.is_compressed and page.unpacked_bytes > page.level_bytes


def _body_bytes(page: cython.pointer) -> int:
    return (page.unpacked_bytes if page.is_compressed else page.nbytes) - page.level_bytes


def _level_scratch(page: cython.pointer, shape: Shape) -> int:
    return cython.cast(int64_t, page.count) * ((shape.value_level > 0) + (shape.slot_level > 0))


def _value_scratch(page: cython.pointer) -> int:
    if page.encoding in (PLAIN, BYTE_STREAM_SPLIT):
        return 0
    return cython.cast(int64_t, page.count) * (8 if page.encoding == DELTA_BINARY_PACKED else 4)


def _can_decode(page: cython.pointer, shape: Shape, has_dictionary: bool) -> bool:
    if page.kind == DATA_PAGE and (
        (shape.value_level and page.definition != RLE) or (shape.slot_level and page.repetition != RLE)
    ):
        return False
    if page.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY):
        return has_dictionary
    if page.encoding == DELTA_BINARY_PACKED:
        return shape.physical_type in (INT32, INT64)
    if page.encoding == BYTE_STREAM_SPLIT:
        return shape.stored_width > 0 and shape.physical_type != INT96
    return page.encoding == PLAIN or (page.encoding == RLE and shape.stored_width == 0)


class Wave:
    parcel: Parcel
    first_group: int
    last_group: int  # one past it
    unpacked_bytes: int
    scratch_bytes: int
    masks: dict[int, np.ndarray[Any, Any]]  # bits, by their place in the parcel
    zipped_bytes: int  # that nvCOMP is to make
    largest_zipped_bytes: int
    page_count: int
    column_count: int  # of those with a page here
    snappy_count: int
    zipped_count: int
    _pages: cython.pointer
    _snappy: cython.pointer
    _zipped: cython.pointer
    _column_pages: cython.pointer
    _columns: int

    def __init__(self, first_group: int, most_pages: int, columns: int) -> None:
        self.parcel, self.first_group, self.masks, self._columns = Parcel(), first_group, {}, columns
        self._pages = cython.cast(cython.pointer[PageRecord], malloc(most_pages * cython.sizeof(PageRecord)))
        # A page may bring its dictionary.
        self._snappy = cython.cast(
            cython.pointer[BlockRecord], malloc(4 * most_pages * cython.sizeof(BlockRecord))
        )
        self._zipped = self._snappy + 2 * cython.cast(int64_t, most_pages)
        self._column_pages = cython.cast(cython.pointer[int64_t], calloc(columns, 8))
        if not (self._pages and self._snappy and self._column_pages):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self._pages)
        free(self._snappy)
        free(self._column_pages)

    def tables(self) -> Tables:
        """They follow the pages in the parcel."""
        at = cython.declare(Tables)
        at.pages = round_up(self.parcel.nbytes, 16)
        at.bounds = at.pages + self.page_count * cython.sizeof(PageRecord)
        at.snappy = at.bounds + 8 * (self.column_count + 1)
        at.zipped = at.snappy + self.snappy_count * cython.sizeof(BlockRecord)
        at.arrays = at.zipped + self.zipped_count * cython.sizeof(BlockRecord)
        at.end = at.arrays + self.zipped_count * cython.sizeof(BlockRecord)
        return at

    def write_tables(self, base: int) -> int:
        """Once, with the masks, into the parcel's memory."""
        at, memory = self.tables(), cython.cast(cython.p_char, self.parcel.view.address)
        for place, bits in self.masks.items():
            self.parcel.view.as_numpy()[place : place + len(bits)] = bits
        bound = cython.cast(cython.pointer[int64_t], memory + at.bounds)
        bound[0] = 0
        for column in range(self._columns):
            count, self._column_pages[column] = self._column_pages[column], bound[0]
            if count:
                bound[1] = bound[0] + count
                bound += 1
        pages = cython.cast(cython.pointer[PageRecord], memory + at.pages)
        for index in range(self.page_count):
            pages[self._column_pages[self._pages[index].column]] = self._pages[index]
            self._column_pages[self._pages[index].column] += 1
        _write_blocks(memory + at.snappy, self._snappy, self.snappy_count)
        _write_blocks(memory + at.zipped, self._zipped, self.zipped_count)
        arrays, count = cython.cast(cython.pointer[int64_t], memory + at.arrays), self.zipped_count
        for index in range(count):
            block = self._zipped[index]
            arrays[index], arrays[count + index] = base + block.source, block.source_bytes
            arrays[2 * count + index], arrays[3 * count + index] = base + block.target, block.target_bytes
        return 0

    def _add_page(self, shared: cython.pointer) -> cython.pointer:
        self.column_count += not self._column_pages[shared.column]
        self._column_pages[shared.column] += 1
        self._pages[self.page_count] = shared[0]
        self.page_count += 1
        return self._pages + self.page_count - 1

    def device_bytes(self) -> int:
        """nvCOMP is done with the scratch memory before the other kernels need it."""
        shared_bytes = max(self.scratch_bytes, _nvcomp_scratch(self.zipped_bytes, self.zipped_count))
        return self.unpacked_bytes + self.parcel.nbytes + RECORD_BYTES * self.page_count + shared_bytes

    def _take_scratch(self, nbytes: int) -> int:
        start = self.scratch_bytes
        self.scratch_bytes += round_up(nbytes, 16)
        return start

    def _unpack_later(self, codec: int, source: int, page: cython.pointer, group: int, column: int) -> int:
        """Returns where the device will have decompressed a page's body to."""
        nbytes = _body_bytes(page)
        self.unpacked_bytes += round_up(nbytes, 16)
        if codec == SNAPPY:
            block = self._snappy + self.snappy_count
            self.snappy_count += 1
        else:
            block = self._zipped + self.zipped_count
            self.zipped_count += 1
            self.zipped_bytes += nbytes
            self.largest_zipped_bytes = max(self.largest_zipped_bytes, nbytes)
        block[0] = BlockRecord(
            source, page.nbytes - page.level_bytes, -self.unpacked_bytes, nbytes, column, group
        )
        return -self.unpacked_bytes


class Planner:
    """`numbers` has a list for each row group, with an entry for each column of the index."""

    _index: PageIndex
    _numbers: list[list[Numbers]]
    _masks: list[np.ndarray[Any, Any]] | None
    _columns: list[int]
    _has_nvcomp: bool
    _group: int
    _group_start: int
    _position: int  # in `_columns`
    _page: int
    _pages_left: int

    def __init__(self, index: PageIndex, numbers: list[list[Numbers]], masks: Any, has_nvcomp: bool) -> None:
        self._index, self._numbers, self._masks, self._has_nvcomp = index, numbers, masks, has_nvcomp

    def _shape(self, group: int, column: int) -> Shape:
        numbers = self._numbers[group][column]
        return Shape(numbers.physical_type, numbers.stored_width, numbers.value_level, numbers.slot_level)

    def obstacles(self, budget_bytes: int) -> dict[int, tuple[int, str]]:
        """For each column that the kernels cannot decode: a row group, and the reason."""
        found = {}
        for group in range(len(self._index.groups)):
            for column in range(self._index.column_count):
                reason = self._obstacle_in(
                    self._index.trail(group, column), self._shape(group, column), budget_bytes
                )
                if reason is not None:
                    found[column] = group, reason
        return found

    def _obstacle_in(self, trail: cython.pointer, shape: Shape, budget_bytes: int) -> str | None:
        if trail.is_broken or trail.values_found != trail.chunk.num_values:
            return "its page headers are damaged or unusual"
        if trail.chunk.physical_type != shape.physical_type:
            return "its type is not that of the schema"
        if trail.chunk.codec == ZSTD and not (self._has_nvcomp or can_unzip()):
            return "the system has no libzstd.so.1"
        has_dictionary = cython.declare(cython.bint, trail.pages.kind == DICTIONARY_PAGE)
        if has_dictionary:
            budget_bytes -= self._cost(trail, trail.pages, shape)
        for index in range(trail.page_count):
            page = trail.pages + index
            if max(page.nbytes, page.unpacked_bytes, page.count) > LARGEST_PAGE:
                return "a page has over 1 GiB, or as many values"
            if page.has_crc and not can_check_crc():
                return "the system has no libz.so.1 to check CRCs with"
            if page.kind == DICTIONARY_PAGE:
                if index or not shape.stored_width or page.encoding not in (PLAIN, PLAIN_DICTIONARY):
                    return "its dictionary is unusual"
                if page.count > _body_bytes(page) // shape.stored_width:
                    return "its dictionary is cut short"
            elif not _can_decode(page, shape, has_dictionary):
                return f"a page has encodings that no kernel reads (number {page.encoding} for its values)"
            elif self._cost(trail, page, shape) > budget_bytes:
                return "a page needs more device memory than the parquet_scratch setting allows"
            elif page.encoding == PLAIN and not shape.value_level and page.count // 8 > _body_bytes(page):
                return "a page is too small for its values"
        return None

    def _cost(self, trail: cython.pointer, page: cython.pointer, shape: Shape) -> int:
        """At most what a page adds to a wave."""
        nbytes = cython.declare(int64_t, page.nbytes)
        nbytes += RECORD_BYTES
        if _is_packed(page):
            nbytes += _body_bytes(page)
            if trail.chunk.codec == ZSTD and self._has_nvcomp:
                nbytes += _nvcomp_scratch(_body_bytes(page), 1)
        return (
            nbytes
            if page.kind == DICTIONARY_PAGE
            else nbytes + _level_scratch(page, shape) + _value_scratch(page)
        )

    def rewind(self, columns: list[int]) -> None:
        """Start on these columns, which have no obstacle. In the records they are numbered from 0."""
        self._columns = columns
        self._group = self._group_start = self._position = self._page = self._pages_left = 0
        for group in range(len(self._index.groups)):
            for column in columns:
                self._pages_left += self._index.trail(group, column).page_count

    def next_wave(self, upload_bytes: int, device_bytes: int) -> Wave | None:
        """Within these sizes, unless one page alone is larger."""
        groups = self._index.groups
        if self._group == len(groups):
            return None
        wave = cython.declare(Wave, Wave(self._group, min(self._pages_left, MOST_PAGES), len(self._columns)))
        shared = cython.declare(PageRecord)
        memset(cython.address(shared), 0, cython.sizeof(shared))
        end = reach(groups, self._group)
        while self._group < end:
            shared.group, shared.group_start = self._group, self._group_start
            shared.group_rows, shared.mask = groups[self._group].num_rows, -1
            if self._masks is not None:
                bits = np.packbits(self._masks[self._group], bitorder="little")
                shared.mask = wave.parcel.reserve(len(bits), 0)
                wave.masks[shared.mask] = bits
            wave.last_group = self._group + 1
            while self._position < len(self._columns):
                if not self._add_chunk(wave, cython.address(shared), upload_bytes, device_bytes):
                    return wave
                self._position, self._page = self._position + 1, 0
            self._group, self._group_start, self._position = (
                self._group + 1,
                self._group_start + shared.group_rows,
                0,
            )
        return wave

    def _add_chunk(self, wave: Wave, shared: cython.pointer, upload_bytes: int, device_bytes: int) -> bool:
        """False if the wave is full before the chunk's end. The next one then has the dictionary again."""
        column = cython.declare(cython.int, self._columns[self._position])
        trail, shape = self._index.trail(self._group, column), self._shape(self._group, column)
        unused = cython.declare(int64_t, 0)
        dictionary_bytes = cython.declare(int64_t, 0)  # until it is in this wave
        shared.column, shared.stored_width = self._position, shape.stored_width
        shared.value_level, shared.slot_level = shape.value_level, shape.slot_level
        if trail.pages.kind == DICTIONARY_PAGE:
            self._page = max(self._page, 1)
            dictionary_bytes = self._cost(trail, trail.pages, shape)
        while self._page < trail.page_count:
            page = trail.pages + self._page
            is_indexed = cython.declare(cython.bint, page.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY))
            cost = self._cost(trail, page, shape) + dictionary_bytes * is_indexed
            if wave.page_count and (
                wave.page_count == MOST_PAGES
                or wave.parcel.nbytes + page.nbytes > upload_bytes
                or wave.device_bytes() + cost > device_bytes
            ):
                return False
            if dictionary_bytes and is_indexed:
                shared.dictionary = self._add_body(wave, trail, trail.pages, column, cython.address(unused))
                shared.dictionary_count, dictionary_bytes = trail.pages.count, 0
            record = wave._add_page(shared)
            record.count, record.encoding = page.count, RLE_DICTIONARY if is_indexed else page.encoding
            record.body = self._add_body(wave, trail, page, column, cython.address(record.levels))
            record.body_bytes = _body_bytes(page)
            record.repetition_bytes = -1 if page.kind == DATA_PAGE else page.repetition
            record.definition_bytes = page.definition
            record.level_scratch = wave._take_scratch(_level_scratch(page, shape))
            record.value_scratch = wave._take_scratch(_value_scratch(page))
            self._page += 1
            record.is_last = self._page == trail.page_count and self._group + 1 == len(self._index.groups)
        return True

    def _add_body(
        self, wave: Wave, trail: cython.pointer, page: cython.pointer, column: int, levels: cython.pointer
    ) -> int:
        """Returns where the body will be, decompressed, and sets where the levels before it are."""
        codec = trail.chunk.codec if _is_packed(page) else UNCOMPRESSED
        on_host = cython.declare(cython.bint, codec == ZSTD and not self._has_nvcomp)
        # Dictionaries are read at random, and nvCOMP asks for alignment.
        is_aligned = cython.declare(
            cython.bint, codec == ZSTD or (codec != SNAPPY and page.kind == DICTIONARY_PAGE)
        )
        levels[0] = wave.parcel.add(page, self._group, column, on_host, is_aligned)
        body = levels[0] + page.level_bytes
        if on_host or codec == UNCOMPRESSED:
            return body
        return wave._unpack_later(codec, body, page, self._group, self._position)
