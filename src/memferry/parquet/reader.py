"""`read_parquet`."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from memferry.backends import discovery
from memferry.backends.device import Stream
from memferry.errors import FormatError, report_slow_path
from memferry.parquet.column import Column
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.gpu import GpuDecoder
from memferry.parquet.host import decode_on_host
from memferry.parquet.results import Results
from memferry.parquet.sources import Source
from memferry.parquet.table import Table
from memferry.parquet.upload import upload
from memferry.settings import setting
from memferry.sizes import GiB, parse_size

SCRATCH_BYTES = 2 * GiB


def read_parquet(
    source: Source,
    columns: Iterable[str] | None = None,
    device: Any = None,
    *,
    filters: Any = None,
    filesystem: Any = None,
    trusted: bool = False,
) -> Table:
    """Read a Parquet file, a list of them, a glob or a folder into device memory, and block until it is there.

    `filters` and `filesystem` are as in `pyarrow.parquet.read_table`. A damaged file raises `FormatError`,
    unless it is `trusted`: ZSTD pages then go to nvCOMP, which a damaged one may crash.
    """
    consumer = discovery.device(device).default_stream
    dataset = Dataset(source, filters=filters, filesystem=filesystem)
    fields = dataset.fields(columns)
    return read_selection(dataset, dataset.select(dataset.row_groups), fields, consumer, trusted=trusted)


def read_selection(
    dataset: Dataset,
    selection: Selection,
    fields: list[Any],
    consumer: Stream,
    *,
    trusted: bool = False,
    scratch_bytes: int | None = None,
) -> Table:
    """This blocks, but does not wait for `consumer`, in whose order the table's memory will be reused.

    `scratch_bytes` bounds the device memory beyond the result, in place of the setting.
    """
    device = consumer.device
    if scratch_bytes is None:
        chosen = setting("parquet_scratch")
        scratch_bytes = SCRATCH_BYTES if chosen is None else parse_size(chosen, device.total_bytes)
    results = Results(device)
    decoder = GpuDecoder(selection, fields, results, trusted, scratch_bytes)
    found = _decode(dataset, selection, fields, decoder, results)
    columns = {field.name: found[field.name] for field in fields}
    results.hand_over([array for column in columns.values() for array in column.arrays()], consumer)
    reasons = {name: decoder.reasons[name] for name in columns if name in decoder.reasons}
    for reason in set(reasons.values()):
        report_slow_path(f"pyarrow decodes a Parquet column, as {reason}")
    schema = pa.schema(
        [_as_returned(field, columns[field.name].type) for field in fields], dataset.schema.metadata
    )
    return Table(schema, columns, selection.num_rows, device, reasons)


def _decode(
    dataset: Dataset, selection: Selection, fields: list[Any], decoder: GpuDecoder, results: Results
) -> dict[str, Column]:
    early = [field for field in fields if field.name in decoder.reasons]
    if not early:
        columns, decoded = decoder.decode(), {}
    elif len(early) == len(fields):
        columns, decoded = {}, decode_on_host(dataset, selection, early)
    else:
        with ThreadPoolExecutor(1, "memferry-parquet") as thread:
            beside = thread.submit(decode_on_host, dataset, selection, early)
            columns, decoded = decoder.decode(), beside.result()
    if late := [field for field in fields if field.name not in columns and field.name not in decoded]:
        try:
            decoded |= decode_on_host(dataset, selection, late)
        except FormatError as error:
            for field in late:
                error.add_note(
                    f"The kernels found, in column {field.name!r} of {decoder.reasons[field.name]}"
                )
            raise
    return columns | upload(decoded, results)


def _as_returned(field: Any, held_as: Any) -> Any:
    """Wider offsets can be narrowed again by cutting the column up; wider indices cannot."""
    if pa.types.is_dictionary(field.type) and held_as.index_type != field.type.index_type:
        return field.with_type(pa.dictionary(held_as.index_type, field.type.value_type, field.type.ordered))
    return field
