"""The memory that the kernels decode a column into, and the `Column` that it becomes."""

from typing import Any

import cython
import numpy as np
import pyarrow as pa
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.memferry.parquet.kernels.records import ColumnRecord
from cython.cimports.memferry.parquet.results import part_of

from memferry.arrays.array import Array
from memferry.arrays.frameworks.base import BYTE
from memferry.parquet import results as limits
from memferry.parquet.column import Column
from memferry.parquet.kernels.records import FAULTS
from memferry.parquet.results import Results

cnp.import_array()


def blank_records(count: int) -> np.ndarray[Any, Any]:
    return np.zeros((count, cython.sizeof(ColumnRecord) // 8), np.int64)


def _row(records: Any, index: int) -> cython.pointer:
    return cython.cast(
        cython.pointer[ColumnRecord], cnp.PyArray_GETPTR1(cython.cast(cnp.ndarray, records), index)
    )


def fault_in(records: Any, index: int, stored_rows: int) -> tuple[int, str] | None:
    """What the kernels found wrong with a column, and in which row group; -1 if that is not known."""
    record = _row(records, index)
    if record.fault:
        return record.fault // 256, list(FAULTS.values())[record.fault % 256]
    if record.null_slots and not record.slot_validity:
        return -1, "it has nulls, and its statistics say that it has none"
    if record.total_rows != stored_rows:
        return -1, FAULTS["rows"]
    if (
        record.data
        and record.list_size >= 0
        and record.total_kept_slots != record.total_kept_rows * record.list_size
    ):
        return -1, FAULTS["list size"]
    return None


def slots_counted(records: Any, index: int) -> int:
    return _row(records, index).total_kept_slots


class Output:
    """`slots` is at least the number of elements: the footer counts an empty list as one."""

    _stored: Any  # a StoredColumn
    _results: Results
    _data: Array
    _slot_validity: Array | None
    _offsets: Array | None
    _list_validity: Array | None
    _record: ColumnRecord

    def __init__(
        self, field: Any, stored: Any, rows: int, slots: int, has_nulls: bool, results: Results
    ) -> None:
        self._stored, self._results, numbers = stored, results, stored.numbers
        record = cython.address(self._record)
        record.width, record.list_size = numbers.width, numbers.list_size
        record.row_capacity, record.slot_capacity = rows, slots
        self._data = self._results.empty(slots, numbers.dtype) if record.width else self._bitmap(slots)
        self._slot_validity = self._bitmap(slots) if has_nulls else None
        if numbers.slot_level and record.list_size < 0:
            is_large = pa.types.is_large_list(field.type) or slots > limits.LARGEST_OFFSET
            record.offset_width = 8 if is_large else 4
            self._offsets = self._results.empty(rows + 1, np.dtype(np.int64 if is_large else np.int32))
            self._list_validity = self._bitmap(rows) if field.nullable else None
        record.data, record.offsets = _address(self._data), _address(self._offsets)
        record.slot_validity, record.list_validity = (
            _address(self._slot_validity),
            _address(self._list_validity),
        )

    def _bitmap(self, count: int) -> Array:
        return self._results.empty((count // 32 + 1) * 4, BYTE)

    def describe(self, records: Any, index: int) -> None:
        _row(records, index)[0] = self._record

    def column(self, records: Any, index: int) -> Column:
        """From the record as the kernels left it."""
        record, device, numbers = _row(records, index), self._results.device, self._stored.numbers
        rows, slots = record.total_kept_rows, record.total_kept_slots
        data = _first(self._data, slots if record.width else (slots + 7) // 8)
        validity = _validity(self._slot_validity, slots, record.null_slots)
        values = Column(numbers.element.type, slots, record.null_slots, device, validity, None, data)
        if not numbers.slot_level:
            return values
        kind = pa.large_list(numbers.element) if record.offset_width == 8 else self._stored.field.type
        validity = _validity(self._list_validity, rows, record.null_lists)
        return Column(kind, rows, record.null_lists, device, validity, self._offsets, None, (values,))


def _address(array: Array | None) -> int:
    return 0 if array is None else cython.cast(int64_t, array.view.address)


def _first(array: Array, count: int) -> Array:
    return array if array.view.shape[0] == count else part_of(array, 0, (count,))


def _validity(bitmap: Array | None, count: int, null_count: int) -> Array | None:
    return _first(bitmap, (count + 7) // 8) if bitmap is not None and null_count else None
