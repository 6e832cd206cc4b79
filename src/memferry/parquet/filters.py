"""Row filters. pyarrow evaluates them on the columns that they name, so they mean just what they do there.

Knowing the survivors before anything else is decoded also gives the result its exact size.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from memferry.errors import FormatError, report_slow_path
from memferry.parquet.claims import check_rows
from memferry.parquet.file import ParquetFile, RowGroup
from memferry.parquet.kinds import storage_of
from memferry.parquet.layout import READER_OPTIONS
from memferry.parquet.sources import Found, path_of

_UNUSABLE = pa.field("", pa.struct([]))  # a filter may name a column by its position, so none is removed


class RowFilter:
    def __init__(self, filters: Any, is_remote: bool) -> None:
        try:
            self._expression = pq.filters_to_expression(filters)
        except (TypeError, ValueError, LookupError, OverflowError, pa.ArrowException) as error:
            raise ValueError(
                f"filters must be a pyarrow expression or like [('day', '>=', 3)], not {filters!r}: {error}"
            ) from error
        self._format = ds.ParquetFileFormat(pre_buffer=is_remote, **READER_OPTIONS)

    def fragment_of(self, found: Found, partition: Any) -> Any:
        return self._format.make_fragment(found, found.filesystem or fs.LocalFileSystem(), partition)

    def paths_left(self, fragments: list[Any], schema: Any) -> set[str] | None:
        """The files that their partitions do not rule out; None if `schema` is not enough to tell."""
        try:
            dataset = ds.FileSystemDataset(fragments, schema, self._format)
            return {path_of(fragment) for fragment in dataset.get_fragments(self._expression)}
        except pa.ArrowException:
            return None

    def check(self, schema: Any) -> None:
        try:
            scanner = self._bound_to(schema)
        except pa.ArrowException as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"the filter {self._expression} does not fit the columns: {cause}") from error
        if not pa.types.is_boolean(kind := scanner.projected_schema.types[0]):
            raise ValueError(f"the filter {self._expression} gives {kind}, not true or false")

    def may_meet_nan(self, schema: Any) -> bool:
        """Statistics leave NaN out, so skipping by them can drop rows that pass, as it does in pyarrow."""
        try:
            self._bound_to(pa.schema([_UNUSABLE if _may_hold_nan(field.type) else field for field in schema]))
        except pa.ArrowException:
            return True
        return False

    def _bound_to(self, schema: Any) -> Any:
        return ds.InMemoryDataset([], schema).scanner(columns={"kept": self._expression})

    def groups_left(self, file: ParquetFile, schema: Any) -> set[int]:
        """The row groups that their statistics do not rule out."""
        if not file.footer.has_sound_statistics(file.layout.leaves):
            report_slow_path(
                "a Parquet file's statistics are damaged, so a filter skips none of its row groups"
            )
            return set(range(len(file.footer.group_rows)))
        with file.blamed(file.path):
            return {group.id for group in file.fragment.subset(self._expression, schema).row_groups}

    def survivors(self, groups: Sequence[RowGroup], schema: Any) -> list[np.ndarray[Any, Any]]:
        """A boolean for each row of each group."""
        for group in groups:
            check_rows(group)
        if len(groups) > 1:
            # Whatever is amiss shows again below, where it can be blamed on one group.
            with suppress(OSError, pa.ArrowException):
                verdicts = self._verdicts(groups, schema)
                sizes = [group.num_rows for group in groups]
                if list(map(len, verdicts.chunks)) == sizes:
                    return np.split(_as_mask(verdicts), np.cumsum(sizes[:-1]))
        return [self._survivors_of(group, schema) for group in groups]

    def _survivors_of(self, group: RowGroup, schema: Any) -> np.ndarray[Any, Any]:
        try:
            with group.file.blamed(group.describe()):
                verdicts = self._verdicts([group], schema)
        except FormatError:
            # A tiny file comes here untested, and pyarrow would not have looked at rows that it can rule out.
            if group.index in self.groups_left(group.file, schema):
                raise
            return np.zeros(group.num_rows, bool)
        if len(verdicts) != group.num_rows:
            raise FormatError(f"{group.describe()}: it has {len(verdicts):,} rows, not {group.num_rows:,}")
        return _as_mask(verdicts)

    def _verdicts(self, groups: Sequence[RowGroup], schema: Any) -> Any:
        parts = list(map(_fragment_of, groups))
        rows = ds.FileSystemDataset(parts, schema, self._format)
        return rows.to_table(columns={"kept": self._expression}, use_threads=False)["kept"]


def _may_hold_nan(kind: Any) -> bool:
    return bool(pa.types.is_floating(storage_of(kind)) or pa.types.is_nested(storage_of(kind)))


def _fragment_of(group: RowGroup) -> Any:
    whole = group.file.fragment
    return whole if len(group.file.footer.group_rows) == 1 else whole.subset(row_group_ids=[group.index])


def _as_mask(verdicts: Any) -> np.ndarray[Any, Any]:
    return (verdicts.fill_null(False) if verdicts.null_count else verdicts).to_numpy()
