"""A window's columns, as numbers on a device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.backends.device import Stream
from memferry.errors import FormatError
from memferry.loader.outputs import Input, Output
from memferry.loader.plan import Piece
from memferry.parquet.column import Column, storage_of
from memferry.parquet.dataset import Dataset, Selection
from memferry.parquet.file import RowGroup
from memferry.parquet.host import decode_on_host
from memferry.parquet.layout import is_plain_list
from memferry.parquet.reader import read_selection
from memferry.parquet.results import Results
from memferry.parquet.upload import upload
from memferry.parquet.workers import in_parallel


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    groups: list[RowGroup]  # those with a row that passes the filter
    group_rows: np.ndarray[Any, Any]  # how many do
    outputs: list[Output]
    trusted: bool

    def read(self, pieces: list[Piece], stream: Stream, scratch_bytes: int) -> dict[Input, Column]:
        selection = self._select(pieces)
        inputs = [each for output in self.outputs for each in output.inputs]
        columns = self._made_on_host([each for each in inputs if each.on_host], selection, stream)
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

    def _made_on_host(self, inputs: list[Input], selection: Selection, stream: Stream) -> dict[Input, Column]:
        if not inputs:
            return {}
        decoded = decode_on_host(self.dataset, selection, _fields(inputs))
        numbers = in_parallel(lambda each: _as_numbers(each, decoded[each.name]), inputs, remote=False)
        results = Results(stream.device)
        columns = list(upload([{str(index): made for index, made in enumerate(numbers)}], results).values())
        results.hand_over([array for column in columns for array in column.arrays()], stream)
        return dict(zip(inputs, columns, strict=True))


def _fields(inputs: list[Input]) -> list[Any]:
    return list({each.name: each.field for each in inputs}.values())


def _as_numbers(source: Input, column: Any) -> Any:
    chunks, kind = list(map(_unwrapped, column.chunks)), storage_of(column.type)
    if not is_plain_list(kind):
        return pa.chunked_array([_converted(source, chunks)])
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
    return pa.chunked_array(lists, kind)


def _unwrapped(chunk: Any) -> Any:
    return chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk


def _converted(source: Input, chunks: list[Any]) -> Any:
    is_coded = pa.types.is_dictionary(chunks[0].type)
    values = pa.chunked_array([chunk.dictionary_decode() for chunk in chunks] if is_coded else chunks)
    if source.categories is not None:
        return source.categories.encode(values, source.name, may_be_unknown=source.fill is not None)
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.float64())
    return values.combine_chunks()
