"""A window's columns, as numbers on a device."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from memferry.backends.device import Stream
from memferry.errors import FormatError
from memferry.loader.outputs import Input, Output
from memferry.loader.plan import Piece
from memferry.parquet.column import Column
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.file import RowGroup
from memferry.parquet.host import decode_on_host
from memferry.parquet.kinds import is_plain_list, storage_of
from memferry.parquet.reader import read_selection
from memferry.parquet.results import Results
from memferry.parquet.upload import upload
from memferry.parquet.workers import in_parallel
from memferry.system.profiling import profiled

_TEXT_ROW_BYTES = 32  # the least that a word takes on its way to an id


class Survivors(NamedTuple):
    """The rows of a row group that pass the filter."""

    group: RowGroup
    rows: int
    crc: int  # of which they are; 0 if all


def find_survivors(dataset: Dataset, is_filtered: bool) -> list[Survivors]:
    """For each row group that has any."""
    if not is_filtered:
        return [Survivors(group, group.num_rows, 0) for group in dataset.row_groups]

    def of(run: list[RowGroup]) -> list[Survivors]:
        selection = dataset.select(run)
        if selection.masks is None:
            return [Survivors(group, group.num_rows, 0) for group in selection.groups]
        return list(map(_counted, selection.groups, selection.masks))

    return list(chain(*in_parallel(of, dataset.runs_of(dataset.row_groups), remote=dataset.is_remote)))


def _counted(group: RowGroup, mask: np.ndarray[Any, Any]) -> Survivors:
    rows = int(np.count_nonzero(mask))
    return Survivors(group, rows, 0 if rows == group.num_rows else zlib.crc32(np.packbits(mask).tobytes()))


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    groups: list[RowGroup]  # those with a row that passes the filter
    group_rows: np.ndarray[Any, Any]  # how many do
    outputs: list[Output]
    trusted: bool

    @profiled
    def read(self, pieces: list[Piece], stream: Stream, scratch_bytes: int) -> dict[Input, Column]:
        selection = self._select(pieces)
        inputs = [each for output in self.outputs for each in output.inputs]
        columns = self._made_on_host(
            [each for each in inputs if each.on_host], selection, stream, scratch_bytes
        )
        if plain := [each for each in inputs if not each.on_host]:
            table = read_selection(
                self.dataset,
                selection,
                _fields(plain),
                stream,
                trusted=self.trusted,
                scratch_bytes=scratch_bytes,
            )
            columns |= {each: table[each.name] for each in plain}
        return columns

    def _select(self, pieces: list[Piece]) -> Selection:
        groups = [self.groups[piece.group] for piece in pieces]
        counts = [int(self.group_rows[piece.group]) for piece in pieces]
        whole, rows = self.dataset.select(groups), sum(piece.rows for piece in pieces)
        if whole.num_rows != sum(counts) or len(whole.groups) != len(groups):
            raise FormatError(f"{groups[0].file.path}, or a file read with it, has changed since planning")
        if rows == whole.num_rows:
            return whole
        masks = [piece.mask(count) for piece, count in zip(pieces, counts, strict=True)]
        for index, survivors in enumerate(whole.masks or ()):
            chosen, masks[index] = masks[index], np.zeros_like(survivors)
            masks[index][survivors] = chosen
        return Selection(groups, masks, rows)

    def _made_on_host(
        self, inputs: list[Input], selection: Selection, stream: Stream, scratch_bytes: int
    ) -> dict[Input, Column]:
        if not inputs:
            return {}
        parts = [self._numbers_of(inputs, part) for part in _parts(selection, _fields(inputs), scratch_bytes)]
        numbers = [pa.chunked_array(chain(*chunks)) for chunks in zip(*parts, strict=True)]
        results = Results(stream.device)
        columns = list(upload([{str(index): made for index, made in enumerate(numbers)}], results).values())
        results.hand_over([array for column in columns for array in column.arrays()], stream)
        return dict(zip(inputs, columns, strict=True))

    def _numbers_of(self, inputs: list[Input], selection: Selection) -> list[list[Any]]:
        decoded = decode_on_host(self.dataset, selection, _fields(inputs))
        return in_parallel(lambda each: _as_numbers(each, decoded[each.name]), inputs, remote=False)


def _parts(selection: Selection, fields: list[Any], most_bytes: int) -> Iterator[Selection]:
    """A window is sized for its ids, and the strings behind them may take a thousand times as much."""
    groups, masks = selection.groups, selection.masks
    starts, nbytes = [], most_bytes
    for index, group in enumerate(groups):
        own = sum(max(group.unpacked_bytes(field.name), group.num_rows * _TEXT_ROW_BYTES) for field in fields)
        if nbytes + own > most_bytes:
            starts.append(index)
            nbytes = 0
        nbytes += own
    for start, stop in pairwise([*starts, len(groups)]):
        some, kept = groups[start:stop], masks and masks[start:stop]
        rows = sum(map(np.count_nonzero, kept)) if kept else sum(group.num_rows for group in some)
        yield Selection(some, kept, int(rows))


def _fields(inputs: list[Input]) -> list[Any]:
    return list({each.name: each.field for each in inputs}.values())


def _as_numbers(source: Input, column: Any) -> list[Any]:
    """A chunked array's chunks."""
    chunks, kind = list(map(_unwrapped, column.chunks)), storage_of(column.type)
    if not is_plain_list(kind):
        return [_converted(source, chunks)]
    # The values of a slice include those of the rows that were left out.
    chunks = [
        pa.concat_arrays([chunk]) if len(chunk.values) > len(chunk.flatten()) else chunk for chunk in chunks
    ]
    elements = _converted(source, [_unwrapped(chunk.values) for chunk in chunks])
    if pa.types.is_fixed_size_list(kind):
        kind = pa.list_(elements.type, kind.list_size)
    else:
        kind = pa.large_list(elements.type) if pa.types.is_large_list(kind) else pa.list_(elements.type)
    lists, start = [], 0
    for chunk in chunks:
        own, start = elements[start : start + len(chunk.values)], start + len(chunk.values)
        buffers = chunk.buffers()[: kind.num_buffers]
        lists.append(pa.Array.from_buffers(kind, len(chunk), buffers, chunk.null_count, chunk.offset, [own]))
    return lists


def _unwrapped(chunk: Any) -> Any:
    return chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk


def _converted(source: Input, chunks: list[Any]) -> Any:
    is_coded = pa.types.is_dictionary(chunks[0].type)
    values = pa.chunked_array([chunk.dictionary_decode() for chunk in chunks] if is_coded else chunks)
    if pa.types.is_decimal(values.type) or (pa.types.is_null(values.type) and source.categories is None):
        try:
            values = values.cast(pa.from_numpy_dtype(source.dtype))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"column {source.name!r} has a value that {source.dtype} cannot hold exactly; "
                "give its Feature a float dtype"
            ) from error
    if source.categories is not None:
        return source.categories.encode(values, source.name, may_be_unknown=source.fill is not None)
    return values.combine_chunks()
