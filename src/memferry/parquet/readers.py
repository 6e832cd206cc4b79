"""Opening pyarrow's readers at a cost in proportion to the row groups that are read."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow.parquet as pq

from memferry.parquet.file import ParquetFile, RowGroup
from memferry.parquet.layout import READER_OPTIONS, reader_of

# A whole footer is parsed for no less than one in so many of its row groups. A loader's window has few.
_SMALLEST_SHARE = 8


class Readers:
    """For one selection of row groups. Threads may share it."""

    def __init__(self, groups: Sequence[RowGroup]) -> None:
        self._counts = Counter([group.file for group in groups])
        self._metadata: dict[ParquetFile | RowGroup, Any] = {}

    def open(self, group: RowGroup, source: Any) -> tuple[Any, int]:
        """A reader of the group's open file, and the number by which it knows the group."""
        file = group.file
        is_alone = self._counts[file] * _SMALLEST_SHARE < len(file.footer.group_rows)
        key = group if is_alone else file
        metadata = self._metadata.get(key)
        if metadata is None and is_alone:
            metadata = reader_of(file.footer.excerpt(group.index, source.read_at)).metadata
        reader = pq.ParquetReader()
        reader.open(source, metadata=metadata, pre_buffer=file.filesystem is not None, **READER_OPTIONS)
        self._metadata[key] = reader.metadata
        return reader, 0 if is_alone else group.index
