"""One column in device memory, in Arrow's layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.arrays.array import Array
from memferry.backends.device import Device
from memferry.parquet import export
from memferry.parquet.kinds import is_number, storage_of
from memferry.parquet.results import part_of
from memferry.transfer.api import to_device, to_host


@dataclass(eq=False, repr=False, slots=True)
class Column:
    """A column of a `Table`. Its arrays are `mf.Array`s, which other libraries take with no copy."""

    type: Any
    """The Arrow type."""
    length: int
    null_count: int
    device: Device
    validity: Array | None = None
    """A bit for each row, the lowest first, that is 0 for a null. None if there are no nulls."""
    offsets: Array | None = None
    """For strings and lists: where each row starts in `values`, and where the last one ends."""
    data: Array | None = None
    children: tuple["Column", ...] = ()
    """A list's elements, or a struct's fields."""
    dictionary: "Column | None" = None

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<Column of {self.length:,} {self.type} on {self.device}, {self.null_count:,} null>"

    @property
    def values(self) -> Array | None:
        """Numbers, booleans as bits, a dictionary's indices, strings' bytes, or a list's elements.

        A struct has none; see `children`.
        """
        is_struct = pa.types.is_struct(storage_of(self.type))
        return self.children[0].values if self.children and not is_struct else self.data

    @property
    def buffers(self) -> list[Array | None]:
        """In Arrow's order."""
        if pa.types.is_null(storage_of(self.type)):
            return []
        return [self.validity, *[array for array in (self.offsets, self.data) if array is not None]]

    def _nest(self) -> list["Column"]:
        """This column, and its children to any depth."""
        return [self, *[column for child in self.children for column in child._nest()]]

    def arrays(self) -> list[Array]:
        found = [array for array in (self.validity, self.offsets, self.data) if array is not None]
        for inner in self.children if self.dictionary is None else (self.dictionary,):
            found += inner.arrays()
        return found

    def to_arrow(self) -> Any:
        """A copy on the host, as a `pyarrow.Array`."""
        return download([self])[0]

    def __arrow_c_schema__(self) -> Any:
        return self.type.__arrow_c_schema__()

    def __arrow_c_device_array__(self, requested_schema: Any = None, **options: Any) -> tuple[Any, Any]:
        return self.__arrow_c_schema__(), export.device_array(self, requested_schema, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._plain_data().__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """Numbers as they lie, and fixed-size lists of them as a matrix. Booleans are unpacked to a copy."""
        data, shape = self._plain_data(), self._plain_shape()
        if pa.types.is_boolean(storage_of(self._nest()[-1].type)):
            if options.get("copy") is False:
                raise BufferError("a boolean column holds bits, so it cannot be exported without a copy")
            flags = np.unpackbits(to_host(data), count=int(np.prod(shape)), bitorder="little")
            data = to_device(flags.view(bool), self.device)
            options["copy"] = True  # which marks the capsule, so that nobody takes it for a target
        return part_of(data, 0, shape).__dlpack__(**options)

    def _plain_shape(self) -> tuple[int, ...]:
        return (self.length, *[storage_of(column.type).list_size for column in self._nest()[:-1]])

    def _plain_data(self) -> Array:
        *lists, leaf = columns = self._nest()
        is_plain = all(pa.types.is_fixed_size_list(storage_of(column.type)) for column in lists)
        if leaf.data is None or not (is_plain and is_number(storage_of(leaf.type))):
            raise BufferError(f"DLPack has no place for {self.type}; use the column's values and offsets")
        if nulls := sum(column.null_count for column in columns):
            raise BufferError(
                f"the column has {nulls:,} nulls, which DLPack cannot mark; use its values and validity"
            )
        return leaf.data


def download(columns: list[Column]) -> list[Any]:
    """As pyarrow's arrays, in one transfer."""
    arrays = [array for column in columns for array in column.arrays()]
    fetched = dict(zip(map(id, arrays), to_host(arrays), strict=True))
    return [_assemble(column, fetched) for column in columns]


def _assemble(column: Column, fetched: dict[int, Any]) -> Any:
    kind = storage_of(column.type)
    buffers = [None if array is None else pa.py_buffer(fetched[id(array)]) for array in column.buffers]
    if column.dictionary is not None:
        dictionary = _assemble(column.dictionary, fetched)
        array = pa.DictionaryArray.from_buffers(kind, column.length, buffers, dictionary, column.null_count)
    else:
        children = [_assemble(child, fetched) for child in column.children]
        array = pa.Array.from_buffers(kind, column.length, buffers or [None], column.null_count, 0, children)
    return array if kind is column.type else column.type.wrap_array(array)
