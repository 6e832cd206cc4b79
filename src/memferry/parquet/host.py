"""Decoding by pyarrow, on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memferry.errors import FormatError
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.file import ParquetFile, RowGroup
from memferry.parquet.layout import READER_OPTIONS
from memferry.parquet.pages import PageIndex
from memferry.parquet.workers import in_parallel
from memferry.sizes import KiB, MiB

# Each batch opens the file and takes the GIL a few times. A remote one also coalesces its requests.
_LOCAL_BATCH_BYTES = 256 * KiB
_REMOTE_BATCH_BYTES = 16 * MiB
_PLAUSIBLE_VALUES = 64  # to a byte; a chunk that claims more has its page headers counted


@dataclass(frozen=True)
class _Batch:
    """Columns of one row group that one thread decodes."""

    group: RowGroup
    mask: np.ndarray[Any, Any] | None
    fields: list[Any]


def decode_on_host(dataset: Dataset, selection: Selection, fields: list[Any]) -> dict[str, Any]:
    """A chunked array for each field."""
    metadata: dict[ParquetFile, Any] = {}
    chunks: dict[str, list[Any]] = {field.name: [] for field in fields}
    batches = list(
        _batches(selection, fields, _REMOTE_BATCH_BYTES if dataset.is_remote else _LOCAL_BATCH_BYTES)
    )
    decoded = in_parallel(lambda batch: _decode(dataset, batch, metadata), batches, remote=dataset.is_remote)
    for batch, columns in zip(batches, decoded, strict=True):
        for field, column in zip(batch.fields, columns, strict=True):
            chunks[field.name] += column.chunks
    return {field.name: pa.chunked_array(chunks[field.name], field.type) for field in fields}


def _batches(selection: Selection, fields: list[Any], batch_bytes: int) -> Iterator[_Batch]:
    for index, group in enumerate(selection.groups):
        mask = None if selection.masks is None else selection.masks[index]
        start = nbytes = 0
        for end, field in enumerate(fields, 1):
            nbytes += group.unpacked_bytes(field.name)
            if nbytes >= batch_bytes or end == len(fields):
                yield _Batch(group, mask, fields[start:end])
                start, nbytes = end, 0


def _decode(dataset: Dataset, batch: _Batch, metadata: dict[ParquetFile, Any]) -> list[Any]:
    group = batch.group
    stored = _read(
        group, [field.name for field in batch.fields if field.name in group.file.layout.columns], metadata
    )
    columns = []
    for field in batch.fields:
        column = stored[field.name] if field.name in stored else _constant(dataset, group, field)
        if len(column) != group.num_rows:
            raise FormatError(
                f"{group.describe(field.name)}: it has {len(column):,} rows, not {group.num_rows:,}"
            )
        if column.type != field.type:
            with group.file.blamed(f"{group.describe(field.name)}, which other files have as {field.type}"):
                column = column.cast(field.type)
        columns.append(column if batch.mask is None else _keep(column, batch.mask))
    return columns


def _read(group: RowGroup, names: list[str], metadata: dict[ParquetFile, Any]) -> dict[str, Any]:
    if not names:
        return {}
    file, leaves = group.file, list[int]()
    for name in names:
        stored = file.layout.columns[name]
        leaves += stored.leaves
        for leaf, repeated in zip(stored.leaves, stored.repeated, strict=True):
            _check_claims(group, name, leaf, repeated)
    try:
        with (
            file.open_for_pyarrow() as source,
            file.blamed(group.describe(names[0] if len(names) == 1 else None)),
        ):
            reader = pq.ParquetReader()
            reader.open(
                source, metadata=metadata.get(file), pre_buffer=file.filesystem is not None, **READER_OPTIONS
            )
            metadata[file] = reader.metadata
            table = reader.read_row_group(group.index, leaves, use_threads=False)
            return {name: table[name] for name in names}
    except FormatError:
        for name in names if len(names) > 1 else ():  # to name the column
            _read(group, [name], metadata)
        raise


def _check_claims(group: RowGroup, name: str, leaf: int, repeated: bool) -> None:
    """pyarrow takes memory for as many values as the footer claims."""
    fault = group.file.footer.fault_in(group.index, leaf, repeated)
    count, nbytes = group.file.footer.claim(group.index, leaf)
    if not fault and count > _PLAUSIBLE_VALUES * (nbytes + KiB):
        found = PageIndex([group], [[leaf]]).values_found(0, 0)
        fault = None if found >= count else f"it claims {count:,} values, and its pages hold {found:,}"
    if fault:
        raise FormatError(f"{group.describe(name)}: {fault}")


def _constant(dataset: Dataset, group: RowGroup, field: Any) -> Any:
    """A partition's value in every row, or nulls for a column that this file lacks."""
    if witness := next(iter(group.file.layout.columns.values()), None):  # of the number of rows
        _check_claims(group, witness.field.name, witness.leaves.start, witness.repeated[0])
    value = group.file.partition.get(field.name)
    if dataset.partitions is None or field not in dataset.partitions.schema:
        return pa.chunked_array(
            [pa.nulls(group.num_rows, field.type) if value is None else pa.repeat(value, group.num_rows)]
        )
    dictionary = dataset.partitions.dictionaries[field.name]
    index = pa.scalar(None if value is None else dictionary.index(value).as_py(), field.type.index_type)
    return pa.chunked_array([pa.DictionaryArray.from_arrays(pa.repeat(index, group.num_rows), dictionary)])


def _keep(column: Any, mask: np.ndarray[Any, Any]) -> Any:
    try:
        return column.filter(mask)
    except pa.ArrowNotImplementedError:  # view types have no filter, but can be sliced
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        return pa.chunked_array(
            [chunk for start, end in edges for chunk in column[start:end].chunks], column.type
        )
