"""The memory that the kernels decode a column into, and the `Column` that it becomes."""

from typing import Any

import numpy as np
import pyarrow as pa

from memferry.arrays.array import Array
from memferry.parquet import results as limits
from memferry.parquet.column import Column, dtype_of
from memferry.parquet.kernels.records import COLUMN_FIELDS
from memferry.parquet.layout import Numbers
from memferry.parquet.results import Results, reshaped

_BYTE = np.dtype(np.uint8)
NO_OUTPUT = dict.fromkeys(COLUMN_FIELDS, 0)


class Output:
    """`slots` is at least the number of elements: the footer counts an empty list as one."""

    def __init__(self, field: Any, numbers: Numbers, rows: int, slots: int, results: Results) -> None:
        self._type, self._numbers, self._rows, self._slots, self._results = (
            field.type,
            numbers,
            rows,
            slots,
            results,
        )
        self._element = field.type.value_field if numbers.slot_level else field
        self._data = (
            results.empty(slots, dtype_of(self._element.type)) if numbers.width else self._bitmap(slots)
        )
        self._slot_validity = self._bitmap(slots) if self._element.nullable else None
        self._offsets = self._list_validity = None
        if numbers.slot_level and numbers.list_size < 0:
            is_large = pa.types.is_large_list(field.type) or slots > limits.LARGEST_OFFSET
            self._offsets = results.empty(rows + 1, np.int64 if is_large else np.int32)
            self._list_validity = self._bitmap(rows) if field.nullable else None

    def _bitmap(self, count: int) -> Array:
        return self._results.empty((count // 32 + 1) * 4, _BYTE)

    def record(self) -> dict[str, int]:
        return {
            **NO_OUTPUT,
            "data": self._data.ptr,
            "slot_validity": _address(self._slot_validity),
            "offsets": _address(self._offsets),
            "list_validity": _address(self._list_validity),
            "width": self._numbers.width,
            "offset_width": 0 if self._offsets is None else self._offsets.dtype.itemsize,
            "list_size": self._numbers.list_size,
            "row_capacity": self._rows,
            "slot_capacity": self._slots,
        }

    def column(self, record: dict[str, int]) -> Column:
        """From the record as the kernels left it."""
        device, slots = self._results.device, record["total_kept_slots"]
        data = _first(self._data, slots if self._numbers.width else (slots + 7) // 8)
        validity = _validity(self._slot_validity, slots, record["null_slots"])
        values = Column(self._element.type, slots, record["null_slots"], device, validity, data=data)
        if not self._numbers.slot_level:
            return values
        is_large = self._offsets is not None and self._offsets.dtype == np.int64
        kind = pa.large_list(self._element) if is_large else self._type
        validity = _validity(self._list_validity, self._rows, record["null_lists"])
        return Column(
            kind, self._rows, record["null_lists"], device, validity, self._offsets, children=(values,)
        )


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ptr


def _first(array: Array, count: int) -> Array:
    return array if len(array) == count else reshaped(array, (count,))


def _validity(bitmap: Array | None, count: int, null_count: int) -> Array | None:
    return _first(bitmap, (count + 7) // 8) if bitmap is not None and null_count else None
