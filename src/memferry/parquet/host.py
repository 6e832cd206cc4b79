"""Decoding by pyarrow, on the host."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.errors import FormatError
from memferry.parquet.claims import check_column, check_rows
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.file import RowGroup
from memferry.parquet.layout import UNVIEWED
from memferry.parquet.narrowing import in_chunks_of
from memferry.parquet.readers import Readers
from memferry.parquet.workers import under_way
from memferry.sizes import KiB, MiB

# Each batch opens the file and takes the GIL a few times. A remote one also coalesces its requests.
_LOCAL_BATCH_BYTES = MiB
_LIGHT_BATCH_BYTES = 256 * KiB
_REMOTE_BATCH_BYTES = 16 * MiB
_BATCH_BYTES_PER_LEAF = 16 * KiB  # opening a file takes time for each of its columns, read or not
_ROW_BYTES = 4  # a row takes time to decode, however small its pages are
# What pyarrow says if a row group has over 2 GiB of strings within lists, maps or structs.
_TOO_LONG = re.compile("offset overflow|chunked array outputs")
_FEW_ROWS = 256


@dataclass
class _Batch:
    """Columns of a row group, or of a few small ones, that one thread decodes."""

    schema: Any  # of those columns, with the types that they are to have
    groups: list[RowGroup]
    masks: list[np.ndarray[Any, Any]]  # none if all rows are wanted
    is_light: bool


def decode_on_host(dataset: Dataset, selection: Selection, fields: list[Any]) -> dict[str, Any]:
    """A chunked array for each field."""
    with decoding_on_host(dataset, selection, fields) as bundles:
        return {name: column for bundle in bundles for name, column in bundle.items()}


@contextmanager
def decoding_on_host(
    dataset: Dataset, selection: Selection, fields: list[Any]
) -> Iterator[Iterator[dict[str, Any]]]:
    """Start decoding, and give a few whole columns at a time."""
    groups = selection.groups
    sizes = [_work_bytes(groups[0], field.name) if groups else 0 for field in fields]
    batch_bytes = _REMOTE_BATCH_BYTES if dataset.is_remote else _LOCAL_BATCH_BYTES
    if groups:
        batch_bytes = max(batch_bytes, groups[0].file.layout.leaf_count * _BATCH_BYTES_PER_LEAF)
    bundles = list(map(pa.schema, _bundles(fields, sizes, batch_bytes)))
    by_bundle = [_batches(selection, bundle, dataset.is_remote) for bundle in bundles]
    batches = list(chain(*by_bundle))
    decode = partial(_decode, dataset, readers=Readers(groups))
    are_light = all(batch.is_light for batch in batches)
    with under_way(decode, batches, remote=dataset.is_remote, light=are_light) as decoded:
        yield (
            _joined(bundle, list(islice(decoded, len(own))))
            for bundle, own in zip(bundles, by_bundle, strict=True)
        )


def _batches(selection: Selection, schema: Any, is_remote: bool) -> list[_Batch]:
    batches: list[_Batch] = []
    names, room = schema.names, 0
    for index, group in enumerate(selection.groups):
        nbytes = sum([_work_bytes(group, name) for name in names])
        is_light = nbytes < _LIGHT_BATCH_BYTES and not is_remote
        if not is_light or nbytes > room:
            batches.append(_Batch(schema, [], [], is_light))
            room = _LOCAL_BATCH_BYTES if is_light else 0
        room -= nbytes
        batches[-1].groups.append(group)
        batches[-1].masks += selection.masks[index : index + 1] if selection.masks else []
    return batches


def _work_bytes(group: RowGroup, name: str) -> int:
    return group.unpacked_bytes(name) + group.num_rows * _ROW_BYTES


def _bundles(fields: list[Any], sizes: list[int], batch_bytes: int) -> list[list[Any]]:
    """The largest columns come first, so that the threads finish together."""
    bundles: list[list[Any]] = []
    nbytes = batch_bytes
    for index in sorted(range(len(fields)), key=sizes.__getitem__, reverse=True):
        if nbytes >= batch_bytes:
            bundles.append([])
            nbytes = 0
        bundles[-1].append(fields[index])
        nbytes += sizes[index]
    return bundles


def _joined(schema: Any, tables: list[Any]) -> dict[str, Any]:
    columns = (
        pa.concat_tables(tables).columns if tables else [pa.chunked_array([], kind) for kind in schema.types]
    )
    return dict(zip(schema.names, columns, strict=True))


def _decode(dataset: Dataset, batch: _Batch, readers: Readers) -> Any:
    """A table, handled as a whole: Python would take longer for each small column than decoding does."""
    schema = batch.schema
    table = pa.concat_tables([_table_of(dataset, group, schema, readers) for group in batch.groups])
    if not batch.masks:
        return table
    mask = batch.masks[0] if len(batch.masks) == 1 else np.concatenate(batch.masks)
    kept = pa.array(np.flatnonzero(mask))
    if all(map(pa.types.is_primitive, schema.types)):
        return table.take(kept)
    return pa.Table.from_arrays([_keep(column, mask, kept) for column in table.columns], schema=schema)


def _table_of(dataset: Dataset, group: RowGroup, schema: Any, readers: Readers) -> Any:
    table = _read(group, [name for name in schema.names if name in group.file.layout.columns], readers)
    if table.schema.equals(schema):
        return table
    stored = dict(zip(table.column_names, table.columns, strict=True))
    columns = [
        _as_type(
            group, field, stored[field.name] if field.name in stored else _constant(dataset, group, field)
        )
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _as_type(group: RowGroup, field: Any, column: Any) -> Any:
    if column.type == field.type:
        return column
    with group.file.blamed(f"{group.describe(field.name)}, which other files have as {field.type}"):
        return column.cast(field.type)


def _read(group: RowGroup, names: list[str], readers: Readers) -> Any:
    if not names:
        return pa.table({})
    file, leaves = group.file, list[int]()
    for name in names:
        leaves += file.layout.columns[name].leaves
        check_column(group, name)
    place = group.describe(names[0] if len(names) == 1 else None)
    try:
        with file.open_for_pyarrow() as source, file.blamed(place):
            table = _read_leaves(*readers.open(group, source), leaves)
            table.validate()  # that all columns have one length
        if table.num_rows != group.num_rows:
            raise FormatError(f"{place}: it has {table.num_rows:,} rows, not {group.num_rows:,}")
        return table
    except FormatError:
        for name in names if len(names) > 1 else ():  # to name the column
            _read(group, [name], readers)
        raise


def _read_leaves(reader: Any, group: int, leaves: list[int]) -> Any:
    try:
        return reader.read_row_group(group, leaves, use_threads=False)
    except pa.ArrowException as error:
        if not _TOO_LONG.search(str(error)):
            raise
    return pa.Table.from_batches(reader.iter_batches(_FEW_ROWS, [group], leaves, use_threads=False))


def _constant(dataset: Dataset, group: RowGroup, field: Any) -> Any:
    """A partition's value in every row, or nulls for a column that this file lacks."""
    check_rows(group)
    value = group.file.partition.get(field.name)
    if dataset.partitions is None or field not in dataset.partitions.schema:
        return pa.chunked_array(
            [pa.nulls(group.num_rows, field.type) if value is None else pa.repeat(value, group.num_rows)]
        )
    return pa.chunked_array([dataset.partitions.column(field.name, value, group.num_rows)])


def _keep(column: Any, mask: np.ndarray[Any, Any], kept: Any) -> Any:
    if pa.types.is_primitive(column.type):
        return column.take(kept)
    if column.type.id in UNVIEWED:
        plain = column.cast(UNVIEWED[column.type.id]).filter(mask)
        return pa.chunked_array(
            [piece for chunk in plain.chunks for piece in in_chunks_of(column.type, chunk)], column.type
        )
    try:
        return column.filter(mask)
    except pa.ArrowNotImplementedError:  # nested views have no filter, but can be sliced
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        return pa.chunked_array(
            [chunk for start, end in edges for chunk in column[start:end].chunks], column.type
        )
