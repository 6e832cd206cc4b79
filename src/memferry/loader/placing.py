"""Launching the kernels that take a window's columns to their places in the batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memferry.arrays.array import Array
from memferry.arrays.create import empty
from memferry.arrays.dtypes import DType
from memferry.backends.device import Device, Stream
from memferry.kernels.launch import Kernel, failure_to_build, obstacle
from memferry.loader.kernels import loops, records
from memferry.loader.outputs import Form, Input, Output, bounds_of, is_float
from memferry.loader.plan import Window
from memferry.parquet.column import Column
from memferry.parquet.kinds import storage_of
from memferry.parquet.workers import in_parallel
from memferry.transfer.api import to_device, to_host

KERNELS = {
    name: Kernel("memferry.loader.kernels.programs", name)
    for name in ("place_rows", "place_cells", "place_lists", "number_runs", "copy_runs")
}
RUN_DTYPE = np.dtype(np.int64)
RUN_BYTES = 2 * RUN_DTYPE.itemsize
_CELLS_TO_A_THREAD = 1 << 20


def obstacle_on(gpu: Device) -> str | None:
    """Why a GPU cannot run the kernels. If it can, they are loaded now."""
    return obstacle(gpu) or failure_to_build(tuple(KERNELS.values()), gpu)


@dataclass(frozen=True)
class Places:
    """Where each row of a window goes. With no array, they keep their order."""

    rows: int
    array: Array | None = None

    @property
    def address(self) -> int:
        return 0 if self.array is None else self.array.ptr


class Placer:
    """Everything is queued on one stream. `settle` waits for it, and raises what the kernels found."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._has_kernels = obstacle(stream.device) is None
        self._checks: list[tuple[Array, Output]] = []

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        array: Array = empty(shape, dtype, stream=self._stream)
        return array

    def places(self, window: Window, first: int, end: int, slab_rows: int) -> Places:
        """In slabs that hold the positions [first, end)."""
        rows, key = window.stop - window.start, -1 if window.key is None else window.key
        array = self.empty(rows, np.dtype(np.int64))
        arguments = array.ptr, rows, key, window.start - first, end - first, slab_rows
        self._launch("place_rows", rows, 16, _blocks(rows), arguments)
        return Places(rows, array)

    def place(self, output: Output, columns: list[Column], places: Places, slabs: list[int]) -> Array | None:
        """For a ragged output this places runs, and returns the values that they point into."""
        if output.form is Form.CELLS:
            self._place_numbers(output, columns, places, slabs)
            return None
        (source,), (lists,) = output.inputs, columns
        list_size = getattr(storage_of(lists.type), "list_size", 0)
        # A null list becomes padding, which may be NaN only if no other row is padded.
        pad = _fill_bits(output, source, needed=lists.null_count > 0, may_be_nan=list_size >= output.width)
        values, size = self._elements(output, lists.children[0]), output.dtype.itemsize
        if output.form is Form.RAGGED:
            assert lists.offsets is not None
            edge = _record(lists.offsets.ptr, 0, lists.offsets.dtype, True, 0, values.ptr // size)
            edges = [edge, (edge[0] + lists.offsets.dtype.itemsize, *edge[1:])]
            self._place_cells(edges, RUN_DTYPE, 0, places, slabs)
            return values
        table, rows = self._upload(slabs), places.rows
        lengths = (
            _address(lists.offsets),
            0 if lists.offsets is None else lists.offsets.dtype.itemsize,
            list_size,
        )
        target = output.width, rows, places.address, table.ptr, size, pad
        arguments = values.ptr, _address(lists.validity), *lengths, *target
        self._launch("place_lists", rows, output.width, _blocks(rows * output.width), arguments)
        return None

    def number_runs(self, batches: np.ndarray[Any, Any], offset_dtype: DType) -> np.ndarray[Any, Any]:
        """Write the offsets for a table of batches, and return it with their totals. This blocks."""
        table = self._upload(batches)
        self._launch(
            "number_runs", len(batches), _most_rows(batches), len(batches), (table.ptr, offset_dtype.itemsize)
        )
        return np.array(to_host(table))

    def copy_runs(self, batches: np.ndarray[Any, Any], offset_dtype: DType, dtype: DType) -> None:
        table, rows = self._upload(batches), _most_rows(batches)
        each = -(-rows // records.RUN_ROWS)
        arguments = table.ptr, offset_dtype.itemsize, dtype.itemsize, each
        self._launch("copy_runs", len(batches), 16 * rows, len(batches) * each, arguments)

    def settle(self) -> None:
        self._stream.synchronize()
        checks, self._checks = self._checks, []
        words, fault = len(records.COLUMN_FIELDS), records.COLUMN_FIELDS.index("fault")
        for table, (_, output) in zip(to_host([table for table, _ in checks]), checks, strict=True):
            for index in np.flatnonzero(table[fault : words * len(output.inputs) : words]):
                raise ValueError(
                    f"column {output.inputs[index].name!r} has a value that {output.dtype} cannot hold "
                    f"exactly; give {output.name!r} another dtype"
                )

    def _elements(self, output: Output, elements: Column) -> Array:
        """A list column's, in the output's type and with no nulls."""
        assert elements.data is not None
        if not (elements.null_count or _converts(output, output.inputs[0])):
            return elements.data
        values = self.empty(len(elements), output.dtype)
        self._place_numbers(output, [elements], Places(len(elements)), [values.ptr])
        return values

    def _place_numbers(self, output: Output, columns: list[Column], places: Places, slabs: list[int]) -> None:
        described = [
            _record(
                _address(column.data),
                _address(column.validity),
                source.dtype,
                _converts(output, source),
                _fill_bits(output, source, needed=True, may_be_nan=True) if column.null_count else 0,
            )
            for source, column in zip(output.inputs, columns, strict=True)
        ]
        table = self._place_cells(described, output.dtype, output.buckets, places, slabs)
        is_safe = all(np.can_cast(source.dtype, output.dtype) for source in output.inputs)
        if not (is_safe or is_float(output.dtype) or output.buckets):
            self._checks.append((table, output))

    def _place_cells(
        self, columns: list[tuple[int, ...]], dtype: DType, buckets: int, places: Places, slabs: list[int]
    ) -> Array:
        words = [word for column in columns for word in column]
        table, width, rows = self._upload(words + slabs), len(columns), places.rows
        converts = any(column[records.COLUMN_FIELDS.index("converts")] for column in columns)
        target = _kind(dtype), dtype.itemsize, *((0, 0) if is_float(dtype) else bounds_of(dtype)), buckets
        arguments = table.ptr, width, rows, places.address, table.ptr + 8 * len(words), *target, int(converts)
        self._launch("place_cells", rows, width, _blocks(rows * width), arguments)
        return table

    def _upload(self, table: Any) -> Array:
        array: Array = to_device(np.asarray(table, np.int64), stream=self._stream)
        return array

    def _launch(
        self, name: str, items: int, cells_each: int, programs: int, arguments: Sequence[int]
    ) -> None:
        """As so many programs or, on the CPU, as loops over the rows or batches."""
        if self._has_kernels:
            KERNELS[name].launch(self._stream, (programs,), *arguments)
            return
        self._stream.synchronize()
        loop, step = getattr(loops, name), -(-_CELLS_TO_A_THREAD // max(cells_each, 1))
        in_parallel(
            lambda at: loop(at, min(at + step, items), *arguments), range(0, items, step), remote=False
        )


def _blocks(count: int) -> int:
    return -(-count // records.BLOCK)


def _most_rows(batches: np.ndarray[Any, Any]) -> int:
    return int(batches[:, records.BATCH_FIELDS.index("rows")].max())


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ptr


def _kind(dtype: DType) -> int:
    if dtype.name == "bfloat16":
        return records.BRAIN_FLOAT
    return {"i": records.SIGNED, "f": records.FLOAT}.get(dtype.kind, records.UNSIGNED)


def _record(
    values: int, validity: int, dtype: DType, converts: bool, fill: int, bias: int = 0
) -> tuple[int, ...]:
    return values, validity, _kind(dtype), 0 if dtype.kind == "b" else dtype.itemsize, converts, fill, bias, 0


def _converts(output: Output, source: Input) -> bool:
    return source.dtype != output.dtype or source.dtype.kind == "b" or output.buckets > 0


def _fill_bits(output: Output, source: Input, *, needed: bool, may_be_nan: bool) -> int:
    fill = source.fill
    if fill is None and may_be_nan and is_float(source.dtype) and is_float(output.dtype):
        fill = np.nan
    if fill is None and needed:
        raise ValueError(f"column {source.name!r} has nulls: {source.advice}")
    return int(np.array(0 if fill is None else fill, output.dtype).view(f"i{output.dtype.itemsize}"))
