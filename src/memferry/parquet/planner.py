"""Which pages the kernels can decode, and cutting those into waves."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memset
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
from cython.cimports.memferry.parquet.planner import Group, Shape

from memferry.parquet.layout import Numbers
from memferry.parquet.pages import PageIndex
from memferry.parquet.parcel import can_check_crc, can_unzip
from memferry.parquet.wave import Wave

cnp.import_array()

LARGEST_PAGE = cython.declare(int64_t, (1 << 30) - 1)  # in bytes and in values: the kernels count in 32 bits
MOST_PAGES = cython.declare(int64_t, 8192)  # in a wave
RECORD_BYTES = cython.declare(int64_t, 1024)  # a page's share of the tables, its header and its padding
INT32, INT64, INT96 = 1, 2, 3  # Parquet's numbers


def _nvcomp_scratch(nbytes: int, count: int) -> int:
    """About what nvCOMP 6.0 asks for. This only sizes the waves."""
    return nbytes * 49 // 16 + count * 7000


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


class Planner:
    """`numbers` has a list for each row group, with an entry for each column of the index."""

    index: PageIndex
    has_masks: bool
    has_nvcomp: bool
    has_snappy: bool  # among the chosen columns
    has_zstd: bool
    upload_bytes: int  # a wave stays within these two, unless one page alone is larger
    device_bytes: int
    group: int  # the next wave's first
    group_count: int
    _groups: cython.pointer
    _kept: list[Any]
    _columns: cython.p_int
    _column_count: int
    _position: int  # in `_columns`
    _page: int

    def __init__(self, index: PageIndex, numbers: list[list[Numbers]], masks: Any, has_nvcomp: bool) -> None:
        self.index, self.has_masks, self.has_nvcomp = index, masks is not None, has_nvcomp
        self.group_count, self._kept = len(numbers), []
        self._groups = cython.cast(
            cython.pointer[Group], self._keep(np.zeros(len(numbers) * cython.sizeof(Group), np.uint8))
        )
        start, ends = 0, iter(self.index.batch_ends)
        for number in range(self.group_count):
            group = self._groups + number
            if number:
                group[0] = group[-1]
            if number == group.batch_end:
                group.batch_end = next(ends)
            if not number or numbers[number] is not numbers[number - 1]:
                shapes = [
                    (n.physical_type, n.stored_width, n.value_level, n.slot_level) for n in numbers[number]
                ]
                group.shapes = cython.cast(cython.pointer[Shape], self._keep(np.array(shapes, np.intc)))
            if masks is not None:
                group.mask = cython.cast(
                    cython.p_char, self._keep(np.packbits(masks[number], bitorder="little"))
                )
            group.start, group.rows = start, self.index.groups[number].num_rows
            start += self.index.groups[number].num_rows

    def _keep(self, array: Any) -> cython.p_void:
        self._kept.append(array)
        return cnp.PyArray_DATA(array)

    def obstacles(self, budget_bytes: int) -> dict[int, tuple[int, str]]:
        """For each column that the kernels cannot decode: a row group, and the reason."""
        found = {}
        for group in range(self.group_count):
            for column in range(self.index.column_count):
                reason = self._obstacle_in(
                    self.index.trail(group, column), self._groups[group].shapes[column], budget_bytes
                )
                if reason is not None:
                    found[column] = group, reason
        return found

    def _obstacle_in(self, trail: cython.pointer, shape: Shape, budget_bytes: int) -> str | None:
        if trail.is_broken or trail.values_found != trail.chunk.num_values:
            return "its page headers are damaged or unusual"
        if trail.chunk.physical_type != shape.physical_type:
            return "its type is not that of the schema"
        if trail.chunk.codec == ZSTD and not (self.has_nvcomp or can_unzip()):
            return "the system has no libzstd.so.1"
        has_dictionary = cython.declare(cython.bint, trail.pages.kind == DICTIONARY_PAGE)
        if has_dictionary:
            budget_bytes -= self._cost(trail, trail.pages, shape)
        for index in range(trail.page_count):
            page = trail.pages + index
            if max(page.nbytes, page.unpacked_bytes, page.count) > LARGEST_PAGE:
                return "a page has over 1 GiB, or as many values"
            if _is_packed(page) and 0 < trail.chunk.unpacked_bytes < page.unpacked_bytes:
                return "a page claims more bytes than its whole chunk"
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
            if trail.chunk.codec == ZSTD and self.has_nvcomp:
                nbytes += _nvcomp_scratch(_body_bytes(page), 1)
        return (
            nbytes
            if page.kind == DICTIONARY_PAGE
            else nbytes + _level_scratch(page, shape) + _value_scratch(page)
        )

    def choose(self, columns: list[int]) -> int:
        """Plan these columns, which the records number from 0. Returns how many pages a wave may have."""
        self._columns, self._column_count = (
            cython.cast(cython.p_int, self._keep(np.array(columns, np.intc))),
            len(columns),
        )
        pages = cython.declare(int64_t, 0)
        for group in range(self.group_count):
            for position in range(self._column_count):
                trail = self.index.trail(group, self._columns[position])
                pages += trail.page_count
                self.has_snappy |= trail.chunk.codec == SNAPPY
                self.has_zstd |= trail.chunk.codec == ZSTD
        return min(pages, MOST_PAGES)

    def rewind(self) -> None:
        self.group = self._position = self._page = 0

    def plan(self, wave: Wave) -> None:
        """Make `wave` the next one."""
        shared = cython.declare(PageRecord)
        memset(cython.address(shared), 0, cython.sizeof(shared))
        wave.clear()
        end = self._groups[self.group].batch_end
        while self.group < end:
            group = self._groups + self.group
            shared.group, shared.group_start, shared.group_rows, shared.mask = (
                self.group,
                group.start,
                group.rows,
                -1,
            )
            if group.mask:
                shared.mask = wave.parcel.add_bytes(group.mask, (group.rows + 7) // 8)
            while self._position < self._column_count:
                if not self._add_chunk(wave, cython.address(shared)):
                    return
                self._position, self._page = self._position + 1, 0
            self.group, self._position = self.group + 1, 0

    def _add_chunk(self, wave: Wave, shared: cython.pointer) -> bool:
        """False if the wave is full before the chunk's end. The next one then has the dictionary again."""
        column = self._columns[self._position]
        trail, shape = self.index.trail(self.group, column), self._groups[self.group].shapes[column]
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
            if self._is_full(wave, page, self._cost(trail, page, shape) + dictionary_bytes * is_indexed):
                return False
            if dictionary_bytes and is_indexed:
                shared.dictionary = self._add_body(wave, trail, trail.pages, cython.address(unused))
                shared.dictionary_count, dictionary_bytes = trail.pages.count, 0
            record = wave.add_page(shared)
            record.count, record.encoding = page.count, RLE_DICTIONARY if is_indexed else page.encoding
            record.body = self._add_body(wave, trail, page, cython.address(record.levels))
            record.body_bytes = _body_bytes(page)
            record.repetition_bytes = -1 if page.kind == DATA_PAGE else page.repetition
            record.definition_bytes = page.definition
            record.level_scratch = wave.take_scratch(_level_scratch(page, shape))
            record.value_scratch = wave.take_scratch(_value_scratch(page))
            self._page += 1
            record.is_last = self._page == trail.page_count and self.group + 1 == self.group_count
        return True

    def _is_full(self, wave: Wave, page: cython.pointer, cost: int) -> bool:
        sizes = cython.address(wave.sizes)
        # nvCOMP is done with the scratch memory before the other kernels need it.
        scratch_bytes = max(sizes.scratch_bytes, _nvcomp_scratch(sizes.zipped_bytes, sizes.zipped_blocks))
        return sizes.pages > 0 and (
            sizes.pages == wave.most_pages
            or wave.parcel.nbytes + page.nbytes > self.upload_bytes
            or wave.scratch_start() + scratch_bytes + cost > self.device_bytes
        )

    def _add_body(
        self, wave: Wave, trail: cython.pointer, page: cython.pointer, levels: cython.pointer
    ) -> int:
        """Returns where the body will be, decompressed, and sets where the levels before it are."""
        codec = trail.chunk.codec if _is_packed(page) else UNCOMPRESSED
        on_host = cython.declare(cython.bint, codec == ZSTD and not self.has_nvcomp)
        # Dictionaries are read at random, and nvCOMP asks for alignment.
        is_aligned = cython.declare(
            cython.bint, codec == ZSTD or (codec != SNAPPY and page.kind == DICTIONARY_PAGE)
        )
        levels[0] = wave.parcel.add_page(page, self.group, self._columns[self._position], on_host, is_aligned)
        body = levels[0] + page.level_bytes
        if on_host or codec == UNCOMPRESSED:
            return body
        block = BlockRecord(
            body, page.nbytes - page.level_bytes, 0, _body_bytes(page), self._position, self.group
        )
        return wave.add_block(block, codec == SNAPPY)
