"""From a column in one piece back to the file's type, whose offsets or indices may be too narrow for that."""

from typing import Any

import pyarrow as pa


def in_chunks_of(kind: Any, array: Any) -> list[Any]:
    """`array` is no slice of another."""
    try:
        return [_narrowed(array, kind)]
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        if len(array) < 2:
            raise
    halves = array[: len(array) // 2], array[len(array) // 2 :]
    return [chunk for half in halves for chunk in in_chunks_of(kind, pa.concat_arrays([half]))]


def _narrowed(array: Any, kind: Any) -> Any:
    """pyarrow's own cast makes no list views, and cannot renumber a dictionary."""
    if array.type == kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_narrowed(array, kind.storage_type))
    if pa.types.is_dictionary(kind):
        return _with_used_words(array, kind)
    if not pa.types.is_nested(kind):
        return array.cast(kind)
    buffers = [array.buffers()[0], *_extents(array, kind)]
    if pa.types.is_struct(kind):
        children = [_narrowed(array.field(index), field.type) for index, field in enumerate(kind)]
    else:
        children = [_narrowed(array.values, kind.field(0).type)]
    return pa.Array.from_buffers(kind, len(array), buffers, array.null_count, 0, children)


def _extents(array: Any, kind: Any) -> list[Any]:
    """The buffers after the validity: a list's offsets, and a list view's sizes."""
    if kind.num_buffers == 1:
        return []
    is_large = pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind)
    offsets = array.offsets.cast(pa.int64() if is_large else pa.int32()).to_numpy()
    parts = [offsets] if kind.num_buffers == 2 else [offsets[:-1], offsets[1:] - offsets[:-1]]
    return list(map(pa.py_buffer, parts))


def _with_used_words(array: Any, kind: Any) -> Any:
    import pyarrow.compute as pc  # slow to import, and seldom needed

    used = array.indices.unique().drop_null().sort()
    indices = pc.index_in(array.indices, used).cast(kind.index_type)
    words = _narrowed(array.dictionary.take(used), kind.value_type)
    return pa.DictionaryArray.from_arrays(indices, words, ordered=kind.ordered)
