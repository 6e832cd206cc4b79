"""The files of a source, their joined schema, and the row groups that a filter leaves."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from memferry.errors import FormatError
from memferry.parquet.file import ParquetFile, RowGroup
from memferry.parquet.joining import joined_schema
from memferry.parquet.partitions import Partitions, find_partitions
from memferry.parquet.sources import Found, Source, find_files, path_of
from memferry.parquet.workers import in_parallel
from memferry.sizes import MiB

if TYPE_CHECKING:
    from memferry.parquet.filters import RowFilter

_RUN_ROWS, _RUN_GROUPS = 100_000, 16
_LIGHT_FOOTER_CHUNKS = 100
_TINY_FILE_ROWS, _TINY_FILE_BYTES = 8192, MiB


@dataclass(frozen=True)
class Selection:
    """Rows to read: row groups in some order and, under a filter, a boolean for each row of each."""

    groups: list[RowGroup]
    masks: list[np.ndarray[Any, Any]] | None
    num_rows: int


class Dataset:
    """Reads the footers, and nothing more. Threads may share it."""

    def __init__(self, source: Source, *, filters: Any = None, filesystem: Any = None) -> None:
        found = find_files(source, filesystem)
        self.is_remote = any(file.filesystem is not None for file in found)
        self.partitions: Partitions | None = find_partitions([file.folders for file in found])
        self._filter: RowFilter | None = None
        if filters is not None and not (isinstance(filters, list | tuple) and not filters):
            from memferry.parquet import filters as row_filters  # imports pyarrow.dataset, which is slow

            self._filter = row_filters.RowFilter(filters, self.is_remote)
        self.files = self._open(found)
        self.schema = self._with_partitions(joined_schema(self.files))
        self.row_groups = self._groups_left()

    def _open(self, found: list[Found]) -> list[ParquetFile]:
        """The first file is opened for its schema; the others, unless their partition is ruled out."""
        first = ParquetFile(found[0].path, found[0].filesystem)
        wanted: Sequence[int] = range(len(found))
        if self._filter is not None and self.partitions is not None:
            fragments = [self._fragment(file, index, first) for index, file in enumerate(found)]
            left = self._filter.paths_left(fragments, self._with_partitions(first.layout.schema))
            if left is not None:
                wanted = [index for index in wanted if not index or path_of(fragments[index]) in left]

        def open_one(index: int) -> ParquetFile:
            file = ParquetFile(found[index].path, found[index].filesystem) if index else first
            if self._filter is not None:
                file.fragment = self._fragment(found[index], index, file)
            if self.partitions is not None:
                file.partition = self.partitions.values[index]
            return file

        return in_parallel(open_one, wanted, remote=self.is_remote, light=True)

    def _fragment(self, found: Found, index: int, like: ParquetFile) -> Any:
        """pyarrow's view of a file that has the columns of `like`."""
        assert self._filter is not None
        guarantee = None if self.partitions is None else self.partitions.guarantee(index, like.layout.columns)
        return self._filter.fragment_of(found, guarantee)

    def _with_partitions(self, schema: Any) -> Any:
        """Some writers keep a partition's column in the files too; that one is used."""
        for field in () if self.partitions is None else self.partitions.schema:
            if field.name not in schema.names:
                schema = schema.append(field)
        return schema

    def _groups_left(self) -> list[RowGroup]:
        groups = [
            RowGroup(file, index, rows)
            for file in self.files
            for index, rows in enumerate(file.footer.group_rows)
            if rows
        ]
        row_filter = self._filter
        if row_filter is None:
            return groups
        row_filter.check(self.schema)
        files = self._worth_pruning(row_filter)
        prune = partial(row_filter.groups_left, schema=self.schema)
        chunks = sum(len(file.footer.group_rows) * file.layout.leaf_count for file in files)
        are_light = chunks < _LIGHT_FOOTER_CHUNKS * len(files)
        indices = in_parallel(prune, files, remote=self.is_remote, light=are_light)
        left = dict(zip(files, indices, strict=True))
        return [group for group in groups if group.file not in left or group.index in left[group.file]]

    def _worth_pruning(self, row_filter: "RowFilter") -> list[ParquetFile]:
        """Tiny files' statistics are tested one by one, which takes longer than filtering them together."""
        larger = [file for file in self.files if not _is_tiny(file)]
        if len(self.files) - len(larger) < 2 or row_filter.may_meet_nan(self.schema):
            return self.files
        return larger

    def fields(self, names: Iterable[str] | None) -> list[Any]:
        """The fields with these names, or all."""
        if isinstance(names, str):
            raise TypeError(f"columns is a list of names: write [{names!r}]")
        first = self.files[0].layout
        if names is None and self.schema is first.schema and len(first.columns) == len(first.schema):
            return [stored.field for stored in first.columns.values()]
        known = self.schema.names
        counts, by_name = Counter(known), dict(zip(known, self.schema, strict=True))
        wanted = known if names is None else list(dict.fromkeys(names))
        for name in wanted:
            if not isinstance(name, str):
                raise TypeError(f"a column is given by its name, not by {name!r}")
            if counts[name] > 1:
                raise FormatError(f"{self.files[0].path} has {counts[name]} columns named {name!r}")
            if name not in counts:
                lowered = {candidate.lower(): candidate for candidate in known}
                nearest = difflib.get_close_matches(name.lower(), lowered, 1)
                hint = f"did you mean {lowered[nearest[0]]!r}?" if nearest else f"it has {known[:20]}"
                raise ValueError(f"{self.files[0].path} has no column {name!r}; {hint}")
        return [by_name[name] for name in wanted]

    def select(self, groups: Sequence[RowGroup]) -> Selection:
        """Apply the filter to some of `row_groups`. Those with no survivor are left out."""
        if self._filter is None:
            return Selection(list(groups), None, sum(group.num_rows for group in groups))
        evaluate = partial(self._filter.survivors, schema=self.schema)
        masks = list(chain.from_iterable(in_parallel(evaluate, self.runs_of(groups), remote=self.is_remote)))
        kept = [(group, mask) for group, mask in zip(groups, masks, strict=True) if mask.any()]
        return Selection(
            [group for group, _ in kept],
            None if all(mask.all() for _, mask in kept) else [mask for _, mask in kept],
            sum(int(np.count_nonzero(mask)) for _, mask in kept),
        )

    def runs_of(self, groups: Sequence[RowGroup]) -> list[list[RowGroup]]:
        """Starting a scan takes as long as filtering a small, local row group, so neighbours share one."""
        runs: list[list[RowGroup]] = []
        rows = 0
        for group in groups:
            rows += group.num_rows
            if not runs or self.is_remote or rows > _RUN_ROWS or len(runs[-1]) == _RUN_GROUPS:
                runs.append([])
                rows = group.num_rows
            runs[-1].append(group)
        return runs


def _is_tiny(file: ParquetFile) -> bool:
    rows = file.footer.group_rows
    is_short = len(rows) == 1 and rows[0] <= _TINY_FILE_ROWS
    return is_short and file.filesystem is None and file.nbytes <= _TINY_FILE_BYTES
