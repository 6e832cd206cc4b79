"""Running the waves: while the lanes read one, the link carries the one before and kernels decode several more."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from memferry.arrays.array import Array
from memferry.backends.device import Device, Event, Stream
from memferry.errors import OutOfMemory, report_slow_path
from memferry.memory.buffer import Buffer
from memferry.memory.registry import get_resource
from memferry.parquet import nvcomp
from memferry.parquet.kernels.records import BLOCK_FIELDS, PAGE_FIELDS
from memferry.parquet.launch import Kernel
from memferry.parquet.origins import Origins
from memferry.parquet.pages import PageIndex
from memferry.parquet.slots import Slots
from memferry.parquet.waves import Planner, Wave
from memferry.sizes import MiB
from memferry.transfer.api import copy, to_device, to_host
from memferry.transfer.handle import Transfer

PARCEL_BYTES = 32 * MiB
_PARCEL_STEP_BYTES = 8 * MiB  # parcels of one size reuse each other's pinned memory
_UPLOADS_IN_FLIGHT = 2
_FILL_PROGRAMS = 8  # for each column

UNSNAP = Kernel("memferry.parquet.kernels.compression", "unsnap")
CHECK_NVCOMP = Kernel("memferry.parquet.kernels.compression", "check_nvcomp", warps=1)
READ_LEVELS = Kernel("memferry.parquet.kernels.levels", "read_levels")
COUNT_KEPT = Kernel("memferry.parquet.kernels.levels", "count_kept")
SUM_COUNTS = Kernel("memferry.parquet.kernels.levels", "sum_counts", warps=1)
FILL_BITMAPS = Kernel("memferry.parquet.kernels.values", "fill_bitmaps")
PLACE_VALUES = Kernel("memferry.parquet.kernels.values", "place_values")
KERNELS = (UNSNAP, CHECK_NVCOMP, READ_LEVELS, COUNT_KEPT, SUM_COUNTS, FILL_BITMAPS, PLACE_VALUES)

_COLUMN, _SOURCE_BYTES, _TARGET_BYTES = (
    PAGE_FIELDS.index("column"),
    BLOCK_FIELDS.index("source_bytes"),
    BLOCK_FIELDS.index("target_bytes"),
)


@dataclass(frozen=True)
class _Ordered:
    """A wave's tables as the kernels want them."""

    pages: Any  # by column
    bounds: Any  # where each column's pages start, and the last one's end
    snappy: Any  # the largest first, as they take the longest
    zipped: Any

    @classmethod
    def of(cls, wave: Wave) -> "_Ordered":
        pages, snappy, zipped = wave.tables()
        pages = pages[pages[:, _COLUMN].argsort(kind="stable")]
        (changes,) = (pages[1:, _COLUMN] != pages[:-1, _COLUMN]).nonzero()
        bounds = np.concatenate(([0], changes + 1, [len(pages)]))
        return cls(
            pages, bounds, *[blocks[(-blocks[:, _SOURCE_BYTES]).argsort()] for blocks in (snappy, zipped)]
        )

    def sizes(self) -> list[int]:
        """In bytes. nvCOMP takes a second copy of its table, as an array for each field."""
        return [table.nbytes for table in (self.pages, self.bounds, self.snappy, self.zipped, self.zipped)]

    def write(self, words: Any, base: int) -> None:
        tables = [self.pages, self.bounds, self.snappy]
        if len(self.zipped):
            tables += [self.zipped, (self.zipped + np.array([base, 0, base, 0, 0, 0])).T]
        np.concatenate([table.ravel() for table in tables], out=words)


class Pipeline:
    """One pass over some columns. `places` is False for a pass that only counts."""

    def __init__(
        self, index: PageIndex, planner: Planner, names: list[str], device: Device, budget_bytes: int
    ) -> None:
        self._index, self._planner, self._names, self._device = index, planner, names, device
        self._slots = Slots(device, budget_bytes)
        self._uploads: deque[Transfer] = deque()
        self._filling: deque[tuple[Wave, _Ordered]] = deque()
        self._summed: Event | None = None

    def run(self, columns: list[int], make_records: Callable[[], Any], home: Stream, *, places: bool) -> Any:
        """Returns the column records as the kernels left them.

        They are made while the lanes read the first waves, and point at memory that is usable on `home`.
        """
        self._planner.rewind(columns)
        try:
            self._fill_next()
            self._fill_next()
            records = to_device(make_records(), stream=home)
            if places:
                FILL_BITMAPS.launch(home, (len(columns), _FILL_PROGRAMS), records.ptr)
            ready = self._summed = home.record()
            while self._filling:
                wave, tables = self._filling[0]
                wave.parcel.finish(self._index.groups, self._names)
                self._filling.popleft()
                self._launch(wave, tables, records, ready, places)
                self._fill_next()
            self._slots.drain()
        except BaseException:
            self._slots.hold_up(home)  # the outputs are about to be freed, and kernels may still write them
            for wave, _ in self._filling:
                wave.parcel.abandon()
            raise
        return to_host(records)

    def _fill_next(self) -> None:
        wave = self._planner.next_wave(PARCEL_BYTES, self._slots.wave_bytes)
        if wave is None:
            return
        tables = _Ordered.of(wave)
        nbytes = wave.parcel_bytes + sum(tables.sizes())
        while len(self._uploads) >= _UPLOADS_IN_FLIGHT:
            self._uploads.popleft().wait()
        origins = Origins(self._index.groups, wave.first_group, wave.last_group, self._index.images)
        self._filling.append((wave, tables))
        wave.parcel.start(self._host_memory(nbytes), nbytes, origins)

    def _host_memory(self, nbytes: int) -> Buffer:
        if nbytes > _PARCEL_STEP_BYTES:
            nbytes = max(nbytes + -nbytes % _PARCEL_STEP_BYTES, PARCEL_BYTES + _PARCEL_STEP_BYTES)
        try:
            return get_resource(self._device, "pinned").allocate(nbytes)
        except OutOfMemory:
            report_slow_path("pinned memory is used up, so Parquet pages are copied once more", warn=True)
            return get_resource(kind="host").allocate(nbytes)

    def _launch(self, wave: Wave, tables: _Ordered, records: Array, ready: Event, places: bool) -> None:
        slot, parcel = self._slots.next(), wave.parcel.view
        stream, columns = slot.stream, records.ptr
        nvcomp_bytes = (
            nvcomp.scratch_bytes(tables.zipped[:, _TARGET_BYTES], stream) if len(tables.zipped) else 0
        )
        before_scratch = wave.unpacked_bytes + parcel.nbytes
        before_scratch += -before_scratch % 256
        memory = self._slots.fit(slot, before_scratch + max(wave.scratch_bytes, nvcomp_bytes))
        base, scratch = memory.ptr + wave.unpacked_bytes, memory.ptr + before_scratch
        pages, bounds, snappy, zipped, arrays, _ = accumulate([base + wave.parcel_bytes, *tables.sizes()])

        host = parcel.as_numpy()
        for place, bits in wave.masks.items():
            host[place : place + len(bits)] = bits
        tables.write(host[wave.parcel_bytes :].view(np.int64), base)
        self._uploads.append(copy(memory.view()[wave.unpacked_bytes :][: len(host)], parcel, stream=stream))

        stream.wait(ready)
        UNSNAP.launch(stream, (len(tables.snappy),), snappy, columns, base)
        if count := len(tables.zipped):
            fields = [arrays + 8 * count * field for field in range(len(BLOCK_FIELDS))]
            nvcomp.decompress(fields, count, scratch, nvcomp_bytes, stream)
            CHECK_NVCOMP.launch(stream, (count,), zipped, columns, *fields[-2:])
        each_page, column_count = (len(tables.pages),), len(tables.bounds) - 1
        READ_LEVELS.launch(stream, each_page, pages, columns, base, scratch)
        stream.wait(self._summed)
        if wave.masks:
            SUM_COUNTS.launch(stream, (column_count, 1), pages, columns, bounds, 0)
            COUNT_KEPT.launch(stream, each_page, pages, base, scratch)
            SUM_COUNTS.launch(stream, (column_count, 2), pages, columns, bounds, 1)
        else:
            SUM_COUNTS.launch(stream, (column_count, 3), pages, columns, bounds, 0)
        self._summed = stream.record()
        if places:
            PLACE_VALUES.launch(stream, each_page, pages, columns, base, scratch)
