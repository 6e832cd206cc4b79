"""Hive partitions: folders named `key=value` that stand for columns."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import fs

from memferry.errors import FormatError


@dataclass(frozen=True)
class Partitions:
    schema: Any
    dictionaries: dict[str, Any]
    expressions: list[Any]  # for each file: what its folders say of its rows
    values: list[dict[str, Any]]


def find_partitions(folders: list[str]) -> Partitions | None:
    """With the types that pyarrow infers. This opens no file."""
    if not any("=" in folder for folder in folders):
        return None
    import pyarrow.dataset as ds  # takes a tenth of a second

    options = ds.FileSystemFactoryOptions(partitioning=ds.HivePartitioning.discover(infer_dictionary=True))
    paths = [f"{folder}/file" for folder in folders]
    factory = ds.FileSystemDatasetFactory(fs.LocalFileSystem(), paths, ds.ParquetFileFormat(), options)
    try:
        dataset = factory.finish(factory.inspect(fragments=0))
    except pa.ArrowInvalid as error:
        raise FormatError(f"the folders such as {folders[0]} do not form Hive partitions: {error}") from error
    expressions = [fragment.partition_expression for fragment in dataset.get_fragments()]
    dictionaries = dict(zip(dataset.schema.names, dataset.partitioning.dictionaries, strict=True))
    return Partitions(
        dataset.schema, dictionaries, expressions, list(map(ds.get_partition_keys, expressions))
    )
