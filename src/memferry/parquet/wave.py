"""A wave: pages that make one upload and one launch of every kernel.

On the device it is its decompressed pages, then from its *base* the parcel with the tables, then scratch.
"""

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import calloc, free, malloc, qsort
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.memferry.parquet.kernels.records import BlockRecord, PageRecord
from cython.cimports.memferry.parquet.wave import Sizes, Tables
from cython.cimports.memferry.system.native import round_up

from memferry.parquet.parcel import Parcel


class Wave:
    parcel: Parcel
    sizes: Sizes
    most_pages: int
    _pages: cython.pointer
    _snappy: cython.pointer
    _zipped: cython.pointer
    _column_pages: cython.pointer
    _column_count: int

    def __init__(self, most_pages: int, column_count: int) -> None:
        self.most_pages, self._column_count = most_pages, column_count
        # A page may bring its dictionary, and its row group's mask.
        self.parcel = Parcel(3 * most_pages + 1)
        self._pages = cython.cast(
            cython.pointer[PageRecord], malloc(self.most_pages * cython.sizeof(PageRecord))
        )
        self._snappy = cython.cast(
            cython.pointer[BlockRecord], malloc(4 * self.most_pages * cython.sizeof(BlockRecord))
        )
        self._column_pages = cython.cast(cython.pointer[int64_t], calloc(column_count, 8))
        if not (self._pages and self._snappy and self._column_pages):
            raise MemoryError
        self._zipped = self._snappy + 2 * self.most_pages

    def __dealloc__(self) -> None:
        free(self._pages)
        free(self._snappy)
        free(self._column_pages)

    def clear(self) -> None:
        self.parcel.clear()
        memset(cython.address(self.sizes), 0, cython.sizeof(Sizes))
        memset(self._column_pages, 0, 8 * self._column_count)

    def add_page(self, shared: cython.pointer) -> cython.pointer:
        self.sizes.columns += not self._column_pages[shared.column]
        self._column_pages[shared.column] += 1
        self._pages[self.sizes.pages] = shared[0]
        self.sizes.pages += 1
        return self._pages + self.sizes.pages - 1

    def add_block(self, block: BlockRecord, is_snappy: bool) -> int:
        """Returns where the device will have decompressed it to."""
        sizes = cython.address(self.sizes)
        sizes.unpacked_bytes += round_up(block.target_bytes, 16)
        block.target = -sizes.unpacked_bytes
        if is_snappy:
            self._snappy[sizes.snappy_blocks] = block
            sizes.snappy_blocks += 1
        else:
            self._zipped[sizes.zipped_blocks] = block
            sizes.zipped_blocks += 1
            sizes.zipped_bytes += block.target_bytes
            sizes.largest_zipped_bytes = max(sizes.largest_zipped_bytes, block.target_bytes)
        return block.target

    def take_scratch(self, nbytes: int) -> int:
        start = self.sizes.scratch_bytes
        self.sizes.scratch_bytes += round_up(nbytes, 16)
        return start

    def tables(self) -> Tables:
        at = cython.declare(Tables)
        at.pages = round_up(self.parcel.nbytes, 16)
        at.bounds = at.pages + self.sizes.pages * cython.sizeof(PageRecord)
        at.snappy = at.bounds + 8 * (self.sizes.columns + 1)
        at.zipped = at.snappy + self.sizes.snappy_blocks * cython.sizeof(BlockRecord)
        at.arrays = at.zipped + self.sizes.zipped_blocks * cython.sizeof(BlockRecord)
        at.end = at.arrays + self.sizes.zipped_blocks * cython.sizeof(BlockRecord)
        return at

    def scratch_start(self) -> int:
        """From the wave's start."""
        return round_up(self.sizes.unpacked_bytes + self.tables().end, 256)

    def write_tables(self, base: int) -> None:
        """Into the parcel's memory, once."""
        at, memory = self.tables(), self.parcel.memory
        bound = cython.cast(cython.pointer[int64_t], memory + at.bounds)
        bound[0] = 0
        for column in range(self._column_count):
            count = self._column_pages[column]
            self._column_pages[column] = bound[0]
            if count:
                bound[1] = bound[0] + count
                bound += 1
        pages = cython.cast(cython.pointer[PageRecord], memory + at.pages)
        for index in range(self.sizes.pages):
            pages[self._column_pages[self._pages[index].column]] = self._pages[index]
            self._column_pages[self._pages[index].column] += 1
        _write_blocks(memory + at.snappy, self._snappy, self.sizes.snappy_blocks)
        _write_blocks(memory + at.zipped, self._zipped, self.sizes.zipped_blocks)
        arrays, count = cython.cast(cython.pointer[int64_t], memory + at.arrays), self.sizes.zipped_blocks
        for index in range(count):
            block = self._zipped[index]
            arrays[index], arrays[count + index] = base + block.source, block.source_bytes
            arrays[2 * count + index], arrays[3 * count + index] = base + block.target, block.target_bytes


def _larger_first(left: cython.p_void, right: cython.p_void) -> int:
    return (
        cython.cast(cython.pointer[BlockRecord], right).source_bytes
        - cython.cast(cython.pointer[BlockRecord], left).source_bytes
    )


def _write_blocks(target: cython.p_char, blocks: cython.pointer, count: int) -> None:
    """The largest take the longest, so they start first."""
    qsort(blocks, count, cython.sizeof(BlockRecord), _larger_first)
    memcpy(target, blocks, count * cython.sizeof(BlockRecord))
