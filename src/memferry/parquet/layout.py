"""A file's schema, and how each of its columns is stored."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memferry.errors import FormatError
from memferry.parquet.kinds import dtype_of, is_number, is_plain_list

MAGIC = b"PAR1"
# What `pyarrow.parquet.read_table` does by default, and checksums.
READER_OPTIONS = {"arrow_extensions_enabled": True, "page_checksum_verification": True}
# What holds the values of a view type in one piece, by the type's id.
UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}

# Parquet's number for each physical type, and the bytes in a value; a boolean is a bit.
_PHYSICAL = {
    "BOOLEAN": (0, 0),
    "INT32": (1, 4),
    "INT64": (2, 8),
    "INT96": (3, 12),
    "FLOAT": (4, 4),
    "DOUBLE": (5, 8),
    "FIXED_LEN_BYTE_ARRAY": (7, 2),
}
_BYTE_ARRAY = 6


@dataclass(frozen=True)
class Leaf:
    """What the footer's entries for one stored column must agree with."""

    physical_type: int
    value_bytes: int  # 0 for strings
    repetition_levels: int
    definition_levels: int


@dataclass(frozen=True)
class Numbers:
    """How the kernels are to read a column of numbers, or of lists of them."""

    element: Any  # the field of the values: the column itself, or its lists' element
    dtype: np.dtype[Any]
    physical_type: int
    stored_width: int
    width: int  # of a value in the result
    value_level: int  # the definition level of a value that is there
    slot_level: int  # from this level up there is a value or a null; 0 unless it is in a list
    list_size: int  # of a fixed-size list, else -1


@dataclass(frozen=True)
class StoredColumn:
    field: Any
    leaves: range
    repeated: tuple[bool, ...]  # for each leaf
    numbers: Numbers | None  # None if only pyarrow can decode it


@dataclass(frozen=True, eq=False)
class Layout:
    schema: Any
    columns: dict[str, StoredColumn]
    stored: Any  # pyarrow's ParquetSchema

    @property
    def leaf_count(self) -> int:
        return len(self.stored)

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return [_leaf(self.stored.column(index)) for index in range(self.leaf_count)]


def reader_of(footer: bytes) -> Any:
    """pyarrow's, of a file that holds nothing else."""
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC), **READER_OPTIONS)
    return reader


@functools.lru_cache(maxsize=32)
def layout_of(outline: bytes) -> Layout:
    """Files of one schema share a layout, so pyarrow is asked once for them all."""
    reader = reader_of(outline)
    schema, stored = reader.schema_arrow, reader.metadata.schema
    columns, first = {}, 0
    for field in schema:
        leaves = range(first, first + _leaf_count(field.type))
        if leaves.stop > len(stored):
            raise FormatError(f"its schema is damaged at column {field.name!r}")
        descriptions = [stored.column(leaf) for leaf in leaves]
        repeated = tuple(leaf.max_repetition_level > 0 for leaf in descriptions)
        numbers = _numbers(field, descriptions[0]) if len(leaves) == 1 else None
        columns[field.name] = StoredColumn(field, leaves, repeated, numbers)
        first = leaves.stop
    return Layout(schema, columns, stored)


def _leaf(leaf: Any) -> Leaf:
    physical_type, value_bytes = _PHYSICAL.get(leaf.physical_type, (_BYTE_ARRAY, 0))
    if leaf.physical_type in ("BOOLEAN", "FIXED_LEN_BYTE_ARRAY"):
        value_bytes = max(leaf.length, 1)
    return Leaf(physical_type, value_bytes, leaf.max_repetition_level + 1, leaf.max_definition_level + 1)


def _leaf_count(kind: Any) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    if not pa.types.is_nested(kind):
        return 1
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields))


def _numbers(field: Any, leaf: Any) -> Numbers | None:
    in_list = is_plain_list(field.type)
    element = field.type.value_field if in_list else field
    if not is_number(element.type) or leaf.physical_type not in _PHYSICAL:
        return None
    slot_level = field.nullable + 1 if in_list else 0
    if (leaf.max_repetition_level, leaf.max_definition_level) != (in_list, slot_level + element.nullable):
        return None
    physical_type, stored_width = _PHYSICAL[leaf.physical_type]
    width = element.type.bit_width // 8
    is_narrowed = stored_width == 4 and pa.types.is_integer(element.type) and width < 4
    is_spark_time = stored_width == 12 and pa.types.is_timestamp(element.type) and element.type.unit == "ns"
    if not (width == stored_width or is_narrowed or is_spark_time):
        return None
    if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY" and leaf.length != stored_width:
        return None
    list_size = getattr(field.type, "list_size", -1)
    return Numbers(
        element,
        dtype_of(element.type),
        physical_type,
        stored_width,
        width,
        leaf.max_definition_level,
        slot_level,
        list_size,
    )
