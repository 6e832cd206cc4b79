"""The pages of one upload, which the lanes read into pinned memory, check and, for ZSTD, decompress."""

import ctypes
from functools import cache

import cython
from cython.cimports.libc.errno import ENOMEM
from cython.cimports.libc.stdint import int64_t, uintptr_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.memferry.parquet.parcel import BAD_FRAME, WRONG_CRC, Checksum, Load, Unzip
from cython.cimports.memferry.system.native import round_up
from cython.cimports.memferry.transfer.cutting import FILE_PIECE_BYTES
from cython.cimports.memferry.transfer.open_file import check_access

from memferry.arrays.view import View
from memferry.errors import FormatError
from memferry.parquet.file import RowGroup
from memferry.parquet.origins import Origins
from memferry.system.lanes import Task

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
    has_failed: bool
    view: View  # of its memory
    memory: cython.p_char
    _loads: cython.pointer
    _load_count: int
    _origins: cython.p_void

    def __init__(self, most_loads: int) -> None:
        self._loads = cython.cast(cython.pointer[Load], malloc(most_loads * cython.sizeof(Load)))
        if not self._loads:
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self._loads)

    def clear(self) -> None:
        self.nbytes = self._load_count = self.cursor = 0

    def _append(self, load: Load, aligned_at: int) -> int:
        """At a place whose byte `aligned_at` is aligned for any kernel."""
        load.target = round_up(self.nbytes + aligned_at, 16) - aligned_at
        self.nbytes = load.target + load.nbytes
        self._loads[self._load_count] = load
        self._load_count += 1
        return load.target

    def add_bytes(self, memory: cython.p_char, nbytes: int) -> int:
        """Returns their place."""
        return self._append(Load(cython.NULL, memory, 0, nbytes, -1, -1, False, 0), 0)

    def add_page(self, page: cython.pointer, group: int, column: int, unzips: bool, is_aligned: bool) -> int:
        """Returns its place."""
        if not is_aligned and self._extends_last_load(page, group):
            last = self._loads + self._load_count - 1
            last.nbytes = page.offset + page.nbytes - last.page.offset
            self.nbytes = last.target + last.nbytes
            return self.nbytes - page.nbytes
        nbytes = cython.declare(cython.size_t, page.unpacked_bytes if unzips else page.nbytes)
        return self._append(Load(page, cython.NULL, 0, nbytes, group, column, unzips, 0), page.level_bytes)

    def _extends_last_load(self, page: cython.pointer, group: int) -> bool:
        if not self._load_count or page.has_crc:
            return False
        last = self._loads + self._load_count - 1
        if last.group != group or last.unzips or last.page.has_crc:
            return False
        return 0 <= page.offset - last.page.offset - cython.cast(int64_t, last.nbytes) <= HEADER_BYTES

    def start(self, origins: Origins) -> None:
        """Set the lanes to work. The caller keeps `origins`, and ends with `complete` or `withdraw`."""
        self._origins = cython.cast(cython.p_void, origins)
        if self.nbytes > FILE_PIECE_BYTES:
            self.post(False)

    def raise_failure(self, groups: list[RowGroup], names: list[str]) -> int:
        for index in range(self._load_count):
            load = self._loads[index]
            if load.failure in (WRONG_CRC, BAD_FRAME):
                cause = "fails its CRC check" if load.failure == WRONG_CRC else "does not decompress"
                raise FormatError(f"{groups[load.group].describe(names[load.column])}: a page {cause}")
            if load.failure:
                check_access(load.failure, groups[load.group].file.path)
        return 0

    def released_pieces(self) -> int:
        return self.nbytes // FILE_PIECE_BYTES + 1

    def run_piece(self, piece: int) -> None:
        """A piece is a stretch of the parcel. A page that must be seen whole goes with its first byte."""
        start = piece * FILE_PIECE_BYTES
        end = start + FILE_PIECE_BYTES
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
            if load.unzips or (load.page and load.page.has_crc):
                failure = self._load_whole(load) if load.target >= start else 0
            elif first < last and load.page:
                offset = load.page.offset + (first - load.target)
                failure = cython.cast(Origins, self._origins).read(
                    load.group, self.memory + first, last - first, offset
                )
            elif first < last:
                memcpy(self.memory + first, load.memory + (first - load.target), last - first)
            if failure:
                load.failure, self.has_failed = failure, True
            load += 1

    def _load_whole(self, load: cython.pointer) -> int:
        page, target = load.page, self.memory + load.target
        stored = cython.cast(cython.p_char, malloc(page.nbytes + 1)) if load.unzips else target
        if not stored:
            return ENOMEM
        failure = cython.cast(Origins, self._origins).read(load.group, stored, page.nbytes, page.offset)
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
