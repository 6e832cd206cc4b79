"""From pyarrow's chunks to one contiguous column on the device, with no copy of the bulk on the host."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.arrays.array import Array
from memferry.arrays.frameworks.base import BYTE
from memferry.errors import FormatError
from memferry.parquet import results as limits
from memferry.parquet.column import Column
from memferry.parquet.kinds import NUMBER_DTYPES, storage_of
from memferry.parquet.layout import UNVIEWED
from memferry.parquet.results import Results, part_of
from memferry.transfer.api import copy

_WIDER_BYTES = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
_SHORT_CHUNK_ROWS = 4096


def upload(bundles: Iterable[dict[str, Any]], results: Results) -> dict[str, Column]:
    """A column's type changes only where the file's cannot hold it in one piece, or is a view."""
    columns: dict[str, Column] = {}
    for bundle in bundles:
        gatherer = _Gatherer(results)
        columns |= {
            name: gatherer.gather(_chunks_of(chunked), chunked.type) for name, chunked in bundle.items()
        }
        copy(gatherer.targets, gatherer.sources).wait()
    return columns


def _chunks_of(chunked: Any) -> list[Any]:
    """Copying a short chunk takes less time than describing it."""
    count = chunked.num_chunks
    if count > 1 and len(chunked) < count * _SHORT_CHUNK_ROWS and chunked.type.id in NUMBER_DTYPES:
        return [chunked.combine_chunks()]
    return chunked.chunks


def _part(chunk: Any, index: int, dtype: np.dtype[Any], start: int, count: int) -> np.ndarray[Any, Any]:
    """Of one of a chunk's own buffers."""
    return np.frombuffer(chunk.buffers()[index] or b"", dtype, count, start * dtype.itemsize if count else 0)


class _Gatherer:
    def __init__(self, results: Results) -> None:
        self._results = results
        self.targets: list[Array] = []
        self.sources: list[np.ndarray[Any, Any]] = []

    def _join(self, parts: list[np.ndarray[Any, Any]], dtype: np.dtype[Any]) -> Array:
        joined, start = self._results.empty(sum(map(len, parts)), dtype), 0
        self.sources += parts
        for part in parts:
            self.targets.append(joined if len(parts) == 1 else part_of(joined, start, part.shape))
            start += len(part)
        return joined

    def _values(self, chunks: list[Any], dtype: np.dtype[Any], each: int) -> Array:
        """Of a type whose rows have `each` numbers."""
        return self._join(
            [_part(chunk, 1, dtype, chunk.offset * each, len(chunk) * each) for chunk in chunks], dtype
        )

    def _bits(self, flags: list[Any]) -> Array:
        joined = pa.concat_arrays(flags or [pa.array([], pa.bool_())])
        return self._join([_part(joined, 1, BYTE, 0, (len(joined) + 7) // 8)], BYTE)

    def gather(self, chunks: list[Any], kind: Any) -> Column:
        storage = storage_of(kind)
        chunks = [chunk if storage is kind else chunk.storage for chunk in chunks if len(chunk)]
        length, null_count = sum(map(len, chunks)), sum([chunk.null_count for chunk in chunks])
        if pa.types.is_null(storage):
            return Column(kind, length, length, self._results.device)
        held_as, parts = self._parts(chunks, storage)
        validity = self._bits([_validity(chunk) for chunk in chunks]) if null_count else None
        return Column(
            kind if held_as is storage or held_as == storage else held_as,
            length,
            null_count,
            self._results.device,
            validity,
            **parts,
        )

    def _parts(self, chunks: list[Any], kind: Any) -> tuple[Any, dict[str, Any]]:
        """The type that the column is held as, and its arrays but for the validity."""
        if (dtype := NUMBER_DTYPES.get(kind.id)) is not None:
            return kind, {"data": self._values(chunks, dtype, 1)}
        if pa.types.is_boolean(kind):
            return kind, {"data": self._bits(chunks)}
        if pa.types.is_dictionary(kind):
            return self._dictionary(chunks, kind)
        if pa.types.is_struct(kind):
            children = [
                self.gather([chunk.field(index) for chunk in chunks], field.type)
                for index, field in enumerate(kind)
            ]
            fields = [field.with_type(child.type) for field, child in zip(kind, children, strict=True)]
            return pa.struct(fields), {"children": tuple(children)}
        if pa.types.is_fixed_size_list(kind):
            size = kind.list_size
            child = self.gather(
                [chunk.values.slice(chunk.offset * size, len(chunk) * size) for chunk in chunks],
                kind.value_type,
            )
            return pa.list_(kind.value_field.with_type(child.type), size), {"children": (child,)}
        if pa.types.is_nested(kind):
            return self._lists(chunks, kind)
        if kind.id in UNVIEWED:
            return self._strings([chunk.cast(UNVIEWED[kind.id]) for chunk in chunks], UNVIEWED[kind.id])
        if kind.num_buffers == 3:
            return self._strings(chunks, kind)
        data, each = self._values(chunks, BYTE, kind.byte_width), kind.byte_width
        return kind, {"data": data if each == 1 else part_of(data, 0, (sum(map(len, chunks)), each))}

    def _offsets(self, pieces: list[np.ndarray[Any, Any]], is_large: bool) -> Array:
        total = sum(int(piece[-1] - piece[0]) for piece in pieces)
        dtype = np.dtype(np.int64 if is_large or total > limits.LARGEST_OFFSET else np.int32)
        parts, end = [np.zeros(1, dtype)], 0
        for piece in pieces:
            shift = end - int(piece[0])
            parts.append(
                piece[1:] if not shift and piece.dtype == dtype else np.add(piece[1:], shift, dtype=dtype)
            )
            end = int(piece[-1]) + shift
        return self._join(parts, dtype)

    def _strings(self, chunks: list[Any], kind: Any) -> tuple[Any, dict[str, Any]]:
        is_large = kind not in _WIDER_BYTES
        dtype = np.dtype(np.int64 if is_large else np.int32)
        pieces = [_part(chunk, 1, dtype, chunk.offset, len(chunk) + 1) for chunk in chunks]
        offsets = self._offsets(pieces, is_large)
        spans = zip(chunks, pieces, strict=True)
        data = self._join(
            [_part(chunk, 2, BYTE, int(at[0]), int(at[-1] - at[0])) for chunk, at in spans], BYTE
        )
        return kind if offsets.dtype == dtype else _WIDER_BYTES[kind], {"offsets": offsets, "data": data}

    def _lists(self, chunks: list[Any], kind: Any) -> tuple[Any, dict[str, Any]]:
        if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
            pieces = [np.cumsum(np.r_[0, chunk.value_lengths().fill_null(0).to_numpy()]) for chunk in chunks]
            elements, is_large = [chunk.flatten() for chunk in chunks], True
        else:
            pieces = [chunk.offsets.to_numpy() for chunk in chunks]
            elements = [chunk.values[at[0] : at[-1]] for chunk, at in zip(chunks, pieces, strict=True)]
            is_large = pa.types.is_large_list(kind)
        offsets, child = self._offsets(pieces, is_large), self.gather(elements, kind.field(0).type)
        parts = {"offsets": offsets, "children": (child,)}
        if not pa.types.is_map(kind):
            as_list = pa.large_list if offsets.dtype == np.int64 else pa.list_
            return as_list(kind.value_field.with_type(child.type)), parts
        if offsets.dtype == np.int64:
            raise FormatError(
                f"a column of maps may have {limits.LARGEST_OFFSET:,} entries; read fewer files"
            )
        if child.type == kind.field(0).type:
            return kind, parts
        return pa.map_(child.type.field(0), child.type.field(1), kind.keys_sorted), parts

    def _dictionary(self, chunks: list[Any], kind: Any) -> tuple[Any, dict[str, Any]]:
        chunks = _with_one_dictionary(chunks or [pa.array([], kind)])
        kind = chunks[0].type
        dictionary = self.gather([chunks[0].dictionary], kind.value_type)
        _, parts = self._parts([chunk.indices for chunk in chunks], kind.index_type)
        return pa.dictionary(kind.index_type, dictionary.type, kind.ordered), {
            **parts,
            "dictionary": dictionary,
        }


def _with_one_dictionary(chunks: list[Any]) -> list[Any]:
    # Merging hashes every word of every chunk, and each chunk of a partition column has all partitions.
    words, kind = chunks[0].dictionary, chunks[0].type
    if all(chunk.dictionary.equals(words) for chunk in chunks[1:]):
        return chunks
    chunked = pa.chunked_array(chunks)
    try:
        return list(chunked.unify_dictionaries().chunks)
    except (pa.ArrowInvalid, pa.ArrowCapacityError):  # too many words for the indices, or for their offsets
        is_long = sum(chunk.dictionary.nbytes for chunk in chunks) >= limits.LARGEST_OFFSET
        word_type = _WIDER_BYTES.get(kind.value_type, kind.value_type) if is_long else kind.value_type
        return list(
            chunked.cast(pa.dictionary(pa.int32(), word_type, kind.ordered)).unify_dictionaries().chunks
        )


def _validity(chunk: Any) -> Any:
    """The chunk's own bitmap, as booleans."""
    bitmap = chunk.buffers()[0]
    if bitmap is None:
        return pa.repeat(True, len(chunk))
    return pa.Array.from_buffers(pa.bool_(), len(chunk), [None, bitmap], 0, chunk.offset)
