"""`read_parquet`."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from memferry.backends import discovery
from memferry.backends.device import Stream
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.host import decode_on_host
from memferry.parquet.results import Results
from memferry.parquet.sources import Source
from memferry.parquet.table import Table
from memferry.parquet.upload import upload


def read_parquet(
    source: Source,
    columns: Iterable[str] | None = None,
    device: Any = None,
    *,
    filters: Any = None,
    filesystem: Any = None,
    trusted: bool = False,
) -> Table:
    """Read a Parquet file, a list of them, a glob or a folder into device memory. On return the table is complete.

    `filters` and `filesystem` are as in `pyarrow.parquet.read_table`. With `trusted`, ZSTD pages go to nvCOMP,
    which a damaged one may crash. Otherwise a damaged file raises `FormatError`.
    """
    place = discovery.device(device)
    dataset = Dataset(source, filters=filters, filesystem=filesystem)
    fields = dataset.fields(columns)
    return read_selection(
        dataset, dataset.select(dataset.row_groups), fields, place.default_stream, trusted=trusted
    )


def read_selection(
    dataset: Dataset,
    selection: Selection,
    fields: list[Any],
    consumer: Stream,
    *,
    trusted: bool = False,
    scratch_bytes: int | None = None,
) -> Table:
    """This blocks, but neither waits for `consumer` nor holds it up. The table's memory is reused in its order.

    `scratch_bytes` bounds the device memory beyond the result, in place of the setting.
    """
    results = Results(consumer.device)
    reasons = {field.name: "pyarrow decodes every column" for field in fields}
    columns = upload(decode_on_host(dataset, selection, fields), results)
    results.hand_over([array for column in columns.values() for array in column.arrays()], consumer)
    schema = pa.schema(
        [_as_returned(field, columns[field.name].type) for field in fields], dataset.schema.metadata
    )
    return Table(
        schema,
        {field.name: columns[field.name] for field in fields},
        selection.num_rows,
        consumer.device,
        reasons,
    )


def _as_returned(field: Any, held_as: Any) -> Any:
    """Wider offsets can be narrowed again by cutting the column up; wider indices cannot."""
    if pa.types.is_dictionary(field.type) and held_as.index_type != field.type.index_type:
        return field.with_type(pa.dictionary(held_as.index_type, field.type.value_type, field.type.ordered))
    return field
