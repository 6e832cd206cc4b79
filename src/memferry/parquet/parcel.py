"""The pages of one upload, which the lanes read into pinned memory, check and, for ZSTD, decompress."""

import ctypes
from functools import cache
from typing import Any

import cython
from cython.cimports.libc.errno import ENOMEM
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.libc.stdlib import free, malloc, realloc
from cython.cimports.libc.string import memcpy
from cython.cimports.memferry.arrays.view import describe
from cython.cimports.memferry.memory.buffer import Buffer
from cython.cimports.memferry.parquet.parcel import BAD_FRAME, WRONG_CRC, Checksum, Load, Unzip
from cython.cimports.memferry.system.native import round_up
from cython.cimports.memferry.transfer.open_file import check_access

from memferry.arrays.frameworks.base import BYTE
from memferry.arrays.view import View
from memferry.errors import FormatError
from memferry.parquet.file import RowGroup
from memferry.parquet.origins import Origins
from memferry.system.lanes import Task

PIECE_BYTES = cython.declare(cython.size_t, 512 << 10)
HEADER_BYTES = cython.declare(int64_t, 256)  # reading so much between two pages costs less than a call

_unzip = cython.declare(Unzip, cython.NULL)
_checksum = cython.declare(Checksum, cython.NULL)


def _find(library: str, name: str) -> int:
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except OSError:
        return 0


@cache
def can_unzip() -> bool:
    """The system's own libzstd can be called with no GIL; one Python call for each page would not scale."""
    global _unzip
    _unzip = cython.cast(Unzip, cython.cast(uintptr_t, _find("libzstd.so.1", "ZSTD_decompress")))
    return _unzip != cython.NULL


@cache
def can_check_crc() -> bool:
    global _checksum
    _checksum = cython.cast(Checksum, cython.cast(uintptr_t, _find("libz.so.1", "crc32")))
    return _checksum != cython.NULL


@cython.no_gc
@cython.cclass
class Parcel(Task):
    nbytes: int
    view: View
    _loads: cython.pointer
    _load_count: int
    _capacity: int
    _memory: cython.p_char
    _origins: Any  # Origins, while the lanes work

    def __dealloc__(self) -> None:
        self.withdraw()
        free(self._loads)

    def reserve(self, nbytes: int, aligned_at: int) -> int:
        """A place whose byte `aligned_at` is aligned for any kernel."""
        start = round_up(self.nbytes + aligned_at, 16) - aligned_at
        self.nbytes = start + nbytes
        return start

    def add(self, page: cython.pointer, group: int, column: int, unzips: bool, is_aligned: bool) -> int:
        """Returns the page's place."""
        if not is_aligned and self._extends_last_load(page, group):
            last = self._loads + self._load_count - 1
            last.nbytes = page.offset + page.nbytes - last.page.offset
            self.nbytes = last.target + last.nbytes
            return self.nbytes - page.nbytes
        if self._load_count == self._capacity:
            grown = realloc(self._loads, (2 * self._capacity + 64) * cython.sizeof(Load))
            if not grown:
                raise MemoryError
            self._loads, self._capacity = cython.cast(cython.pointer[Load], grown), 2 * self._capacity + 64
        nbytes = cython.declare(cython.size_t, page.unpacked_bytes if unzips else page.nbytes)
        target = self.reserve(nbytes, page.level_bytes)
        self._loads[self._load_count] = Load(page, target, nbytes, group, column, unzips, 0)
        self._load_count += 1
        return target

    def _extends_last_load(self, page: cython.pointer, group: int) -> bool:
        if not self._load_count or page.has_crc:
            return False
        last = self._loads + self._load_count - 1
        if (
            last.group != group
            or last.unzips
            or last.page.has_crc
            or last.target + last.nbytes != self.nbytes
        ):
            return False
        return 0 <= page.offset - last.page.offset - cython.cast(int64_t, last.nbytes) <= HEADER_BYTES

    def start(self, memory: Any, nbytes: int, origins: Origins) -> None:
        """Set the lanes to work. `view` is then the first `nbytes` of the buffer, the pages first."""
        buffer = cython.declare(Buffer, memory)
        self.view = describe(buffer.address(), (nbytes,), None, BYTE, None)
        self.view.attach(buffer)
        self._memory, self._origins = cython.cast(cython.p_char, self.view.address), origins
        if self.nbytes > PIECE_BYTES:
            self.post(False)

    def finish(self, groups: list[RowGroup], names: list[str]) -> None:
        with cython.nogil:
            self.complete()
        self._origins = None
        for index in range(self._load_count):
            load = self._loads[index]
            if load.failure in (WRONG_CRC, BAD_FRAME):
                cause = "fails its CRC check" if load.failure == WRONG_CRC else "does not decompress"
                raise FormatError(f"{groups[load.group].describe(names[load.column])}: a page {cause}")
            if load.failure:
                check_access(load.failure, groups[load.group].file.path)

    def abandon(self) -> None:
        with cython.nogil:
            self.withdraw()

    def released_pieces(self) -> int:
        return self.nbytes // PIECE_BYTES + 1

    def run_piece(self, piece: int) -> None:
        """A piece is a stretch of the parcel. A page that must be seen whole goes with its first byte."""
        start = piece * PIECE_BYTES
        end = start + PIECE_BYTES
        low = cython.declare(cython.size_t, 0)
        high = self._load_count
        while low < high:
            middle = (low + high) // 2
            if self._loads[middle].target + self._loads[middle].nbytes < start:
                low = middle + 1
            else:
                high = middle
        load = self._loads + low
        while load < self._loads + self._load_count and load.target < end:
            failure = cython.declare(cython.int, 0)
            first, last = max(start, load.target), min(end, load.target + load.nbytes)
            if load.unzips or load.page.has_crc:
                failure = self._load_whole(load) if load.target >= start else 0
            elif first < last:
                offset = load.page.offset + (first - load.target)
                failure = self._origins.read(load.group, self._memory + first, last - first, offset)
            if failure:
                load.failure = failure
            load += 1

    def _load_whole(self, load: cython.pointer) -> int:
        page, target = load.page, self._memory + load.target
        stored = cython.cast(cython.p_char, malloc(page.nbytes + 1)) if load.unzips else target
        if not stored:
            return ENOMEM
        failure = self._origins.read(load.group, stored, page.nbytes, page.offset)
        if not failure and page.has_crc and _checksum(0, stored, page.nbytes) != page.crc:
            failure = WRONG_CRC
        if load.unzips:
            kept, expected = page.level_bytes, load.nbytes - page.level_bytes
            if not failure:
                memcpy(target, stored, kept)
                if _unzip(target + kept, expected, stored + kept, page.nbytes - kept) != expected:
                    failure = BAD_FRAME
            free(stored)
        return failure
