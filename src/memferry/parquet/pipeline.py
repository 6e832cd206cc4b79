"""Running the waves: the lanes read one, the link carries the one before, and kernels decode several more."""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.memferry.arrays.view import describe
from cython.cimports.memferry.backends.base import HOST, PINNED
from cython.cimports.memferry.memory.registry import current

from memferry.arrays.frameworks.base import BYTE
from memferry.arrays.view import View
from memferry.backends.device import Device, Event, Stream
from memferry.errors import OutOfMemory, report_slow_path
from memferry.memory.buffer import Buffer
from memferry.parquet import nvcomp
from memferry.parquet.launch import Kernel
from memferry.parquet.origins import Origins
from memferry.parquet.pages import PageIndex
from memferry.parquet.slots import Slots
from memferry.parquet.waves import Planner, Wave
from memferry.sizes import MiB
from memferry.transfer.api import copy, to_device, to_host

PARCEL_BYTES = 32 * MiB
_PARCEL_STEP_BYTES = 4 * MiB  # parcels of one size reuse each other's pinned memory
READ_AHEAD = 4  # parcels; the lanes then stay busy while the driver allocates
_UPLOADS_IN_FLIGHT = 3
_FILL_PROGRAMS = 8  # for each column

UNSNAP = Kernel("memferry.parquet.kernels.compression", "unsnap", warps=8)
CHECK_NVCOMP = Kernel("memferry.parquet.kernels.compression", "check_nvcomp", warps=1)
READ_LEVELS = Kernel("memferry.parquet.kernels.levels", "read_levels", warps=2)
COUNT_KEPT = Kernel("memferry.parquet.kernels.levels", "count_kept", warps=2)
SUM_COUNTS = Kernel("memferry.parquet.kernels.levels", "sum_counts", warps=1)
FILL_BITMAPS = Kernel("memferry.parquet.kernels.values", "fill_bitmaps")
PLACE_VALUES = Kernel("memferry.parquet.kernels.values", "place_values")
KERNELS = (UNSNAP, CHECK_NVCOMP, READ_LEVELS, COUNT_KEPT, SUM_COUNTS, FILL_BITMAPS, PLACE_VALUES)


class Pipeline:
    """One pass over some columns."""

    _index: PageIndex
    _planner: Planner
    _names: list[str]
    _device: Device
    _filling: list[Wave]
    _uploads: list[tuple[Event, View]]  # each parcel is kept until the device has read it
    _summed: Event  # behind the last wave's sums, which the next one's carry on

    def __init__(
        self, index: PageIndex, planner: Planner, names: list[str], device: Device, budget_bytes: int
    ) -> None:
        self._index, self._planner, self._names, self._device = index, planner, names, device
        self._slots = Slots(device, budget_bytes)
        self._filling, self._uploads = [], []

    def run(self, columns: list[int], make_records: Callable[[], Any], home: Stream, *, places: bool) -> Any:
        """Returns the column records as the kernels left them. Unless it `places` values, it only counts.

        They are made while the lanes read the first waves, and point at memory that is usable on `home`.
        """
        self._planner.rewind(columns)
        try:
            for _ in range(READ_AHEAD):
                self._fill_next()
            records = to_device(make_records(), stream=home)
            if places:
                FILL_BITMAPS.launch(home, (len(columns), _FILL_PROGRAMS), records.ptr)
            ready = self._summed = home.record()
            while self._filling:
                wave = cython.cast(Wave, self._filling[0])
                wave.parcel.finish(self._index.groups, self._names)
                last = self._launch(wave, records.ptr, ready, places)
                del self._filling[0]
                self._fill_next()
            self._slots.drain(last)
            return to_host(records, stream=last)
        except BaseException:
            self._abandon(home)
            raise

    def _abandon(self, home: Stream) -> int:
        """Everything is about to be freed, while the device may still be using it."""
        for _, parcel in self._uploads:
            cython.cast(View, parcel).buffer.expose()
        for wave in self._filling:
            cython.cast(Wave, wave).parcel.abandon()
        self._slots.hold_up(home)
        return 0

    def _fill_next(self) -> int:
        wave = self._planner.next_wave(PARCEL_BYTES, self._slots.wave_bytes)
        if wave is None:
            return 0
        while len(self._uploads) >= _UPLOADS_IN_FLIGHT:
            self._uploads[0][0].synchronize()
            del self._uploads[0]
        origins = Origins(self._index.groups, wave.first_group, wave.last_group, self._index.images)
        self._filling.append(wave)
        wave.parcel.start(self._host_memory(wave.tables().end), wave.tables().end, origins)
        return 0

    def _host_memory(self, nbytes: int) -> Buffer:
        if nbytes > PARCEL_BYTES // 2:
            nbytes = (max(nbytes, PARCEL_BYTES) // _PARCEL_STEP_BYTES + 1) * _PARCEL_STEP_BYTES
        try:
            return current(self._device, PINNED).new_buffer(nbytes, None)
        except OutOfMemory:
            report_slow_path("pinned memory is used up, so Parquet pages are copied once more", warn=True)
            return current(None, HOST).new_buffer(nbytes, None)

    def _upload(self, memory: Buffer, base: int, parcel: View, stream: Stream) -> int:
        if parcel.buffer.resource.memory_kind == PINNED:
            with cython.nogil:
                status = stream.backend.copy(base, parcel.address, parcel.nbytes, stream.ref.handle)
            self._uploads.append((stream.record(), parcel))
            return stream.backend.check(status, "transfer")
        target = describe(base, parcel.shape, None, BYTE, None)
        target.attach(memory)
        copy(target, parcel, stream=stream).wait()
        return 0

    def _launch(self, wave: Wave, columns: int, ready: Event, places: bool) -> Stream:
        at, slot = wave.tables(), self._slots.next()
        stream, nvcomp_bytes = slot.stream, 0
        if wave.zipped_count:
            nvcomp_bytes = nvcomp.scratch_bytes(
                wave.zipped_count, wave.largest_zipped_bytes, wave.zipped_bytes, stream
            )
        before_scratch = (wave.unpacked_bytes + at.end + 255) // 256 * 256
        memory = self._slots.fit(slot, before_scratch + max(wave.scratch_bytes, nvcomp_bytes))
        base, scratch = memory.ptr + wave.unpacked_bytes, memory.ptr + before_scratch
        wave.write_tables(base)
        self._upload(memory, base, wave.parcel.view, stream)

        stream.wait(ready)
        UNSNAP.launch(stream, (wave.snappy_count,), base + at.snappy, columns, base)
        if wave.zipped_count:
            arrays = [base + at.arrays + 8 * wave.zipped_count * index for index in range(6)]
            nvcomp.decompress(arrays, wave.zipped_count, scratch, nvcomp_bytes, stream)
            CHECK_NVCOMP.launch(stream, (wave.zipped_count,), base + at.zipped, columns, *arrays[-2:])
        pages, bounds, each_page = base + at.pages, base + at.bounds, (wave.page_count,)
        READ_LEVELS.launch(stream, each_page, pages, columns, base, scratch)
        stream.wait(self._summed)
        if wave.masks:
            SUM_COUNTS.launch(stream, (wave.column_count, 1), pages, columns, bounds, 0)
            COUNT_KEPT.launch(stream, each_page, pages, base, scratch)
            SUM_COUNTS.launch(stream, (wave.column_count, 2), pages, columns, bounds, 1)
        else:
            SUM_COUNTS.launch(stream, (wave.column_count, 3), pages, columns, bounds, 0)
        self._summed = stream.record()
        if places:
            PLACE_VALUES.launch(stream, each_page, pages, columns, base, scratch)
        return stream
