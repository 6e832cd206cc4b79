"""One schema for files that have several."""

from typing import Any

import pyarrow as pa

from memferry.errors import FormatError
from memferry.parquet.file import ParquetFile
from memferry.parquet.layout import UNVIEWED


def joined_schema(files: list[ParquetFile]) -> Any:
    """Every column of any file, in a type that holds all its values. Where a file lacks one, it is null."""
    first_with: dict[bytes, ParquetFile] = {}
    for file in files:
        first_with.setdefault(file.footer.outline, file)
    samples = list(first_with.values())
    joined = samples[0].layout.schema
    if all(file.layout.schema.equals(joined) for file in samples[1:]):
        return joined
    for index, file in enumerate(samples):
        try:
            joined = _join(joined, file.layout.schema)
        except pa.ArrowException as error:
            other = next((earlier for earlier in samples[:index] if not _can_join(earlier, file)), samples[0])
            raise FormatError(
                f"the schemas of {other.path} and {file.path} cannot be joined: {error}"
            ) from error
    fields = [
        field if all(field.name in file.layout.columns for file in samples) else field.with_nullable(True)
        for field in joined
    ]
    return pa.schema(fields, joined.metadata)


def _join(first: Any, second: Any) -> Any:
    try:
        return _unify(first, second)
    except pa.ArrowException:
        return _unify(_plain_where_unlike(first, second), _plain_where_unlike(second, first))


def _unify(first: Any, second: Any) -> Any:
    return pa.unify_schemas([first, second], promote_options="permissive")


def _can_join(first: ParquetFile, second: ParquetFile) -> bool:
    try:
        _join(first.layout.schema, second.layout.schema)
    except pa.ArrowException:
        return False
    return True


def _plain_where_unlike(schema: Any, other: Any) -> Any:
    kinds = dict(zip(other.names, other.types, strict=True))
    fields = [field if kinds.get(field.name, field.type) == field.type else _plain(field) for field in schema]
    return pa.schema(fields, schema.metadata)


def _plain(field: Any) -> Any:
    """Categoricals and views are a writer's hints: Parquet stores them as it does any strings."""
    kind = field.type
    if pa.types.is_dictionary(kind):
        return _plain(field.with_type(kind.value_type))
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_plain, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_plain(kind.key_field), _plain(kind.item_field), kind.keys_sorted)
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_plain(kind.value_field), kind.list_size)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_plain(kind.value_field))
    else:
        kind = UNVIEWED.get(kind.id, kind)
    return field.with_type(kind)
