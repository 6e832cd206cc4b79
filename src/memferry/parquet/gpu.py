"""Which columns the kernels can decode, and decoding them."""

from typing import Any

import numpy as np

from memferry.errors import Error, report_slow_path
from memferry.parquet import launch, nvcomp
from memferry.parquet.column import Column
from memferry.parquet.dataset import Selection
from memferry.parquet.file import RowGroup
from memferry.parquet.kernels.records import COLUMN_FIELDS, FAULTS
from memferry.parquet.layout import Layout
from memferry.parquet.outputs import NO_OUTPUT, Output
from memferry.parquet.pages import PageIndex
from memferry.parquet.pipeline import KERNELS, Pipeline
from memferry.parquet.results import Results
from memferry.parquet.waves import Planner

_UNCOMPRESSED, _SNAPPY, _ZSTD = 0, 1, 6
_OTHER_CODECS = {2: "GZIP", 3: "LZO", 4: "BROTLI", 5: "LZ4", 7: "LZ4_RAW"}


class GpuDecoder:
    """Making one reads the page headers. `reasons` then holds the columns that must go to the host."""

    def __init__(
        self, selection: Selection, fields: list[Any], results: Results, trusted: bool, budget_bytes: int
    ) -> None:
        self._selection, self._results, self._budget_bytes = selection, results, budget_bytes
        self.reasons: dict[str, str] = {}
        self._fields: list[Any] = []
        self.names: list[str] = []
        groups = selection.groups
        obstacle = "there are no rows" if not groups else launch.obstacle(results.device)
        layouts = {group.file.layout: group for group in groups}
        for field in fields:
            if reason := obstacle or _obstacle_in_schemas(field, layouts):
                self.reasons[field.name] = reason
        self._fields = self._without_obstacles_in_footers(
            [field for field in fields if field.name not in self.reasons]
        )
        if self._fields and (obstacle := _failure_to_compile(results)):
            self.reasons |= {field.name: obstacle for field in self._fields}
            self._fields = []
        self.names = [field.name for field in self._fields]
        if not self._fields:
            return
        stored = {layout: [layout.columns[name] for name in self.names] for layout in layouts}
        leaves = {layout: [column.leaves[0] for column in columns] for layout, columns in stored.items()}
        numbers = {layout: [column.numbers for column in columns] for layout, columns in stored.items()}
        self._leaves = [leaves[group.file.layout] for group in groups]
        self._numbers = [numbers[group.file.layout] for group in groups]
        self._index = PageIndex(groups, self._leaves)
        has_nvcomp = trusted and nvcomp.is_available(results.device)
        self._planner = Planner(self._index, self._numbers, selection.masks, has_nvcomp)
        for column, (group, reason) in self._planner.obstacles(budget_bytes).items():
            self._give_up(column, group, reason)

    def _without_obstacles_in_footers(self, fields: list[Any]) -> list[Any]:
        by_layout: dict[Layout, list[Any]] = {}
        for group in self._selection.groups:
            layout = group.file.layout
            if layout not in by_layout:
                by_layout[layout] = [layout.columns[field.name] for field in fields]
            for stored, codec in group.file.footer.unusual(
                group.index, by_layout[layout], (_UNCOMPRESSED, _SNAPPY, _ZSTD)
            ):
                cause = (
                    f"no kernel reads {_OTHER_CODECS[codec]}"
                    if codec in _OTHER_CODECS
                    else "its entry in the footer is unusual"
                )
                self.reasons[stored.field.name] = f"{group.describe()}: {cause}"
        return [field for field in fields if field.name not in self.reasons]

    def _give_up(self, column: int, group: int, reason: str) -> None:
        self.reasons[self.names[column]] = f"{self._selection.groups[group].describe()}: {reason}"

    def decode(self) -> dict[str, Column]:
        """A column in which the kernels find a fault is added to `reasons`, so that pyarrow has the last word."""
        slots = self._count_slots()
        columns = [column for column, name in enumerate(self.names) if name not in self.reasons]
        rows, outputs = self._selection.num_rows, {}

        def allocate() -> list[dict[str, int]]:
            for column in columns:
                outputs[column] = Output(
                    self._fields[column], self._numbers[0][column], rows, slots[column], self._results
                )
            return [output.record() for output in outputs.values()]

        records = self._run(columns, allocate, places=True)
        return {self.names[column]: outputs[column].column(record) for column, record in records.items()}

    def _count_slots(self) -> dict[int, int]:
        """The room that each column needs. Under a filter, only decoding the levels tells that of a list."""
        groups, slots, uncounted = self._selection.groups, {}, []
        for column, numbers in enumerate(self._numbers[0] if self.names else ()):
            if self.names[column] in self.reasons:
                continue
            if not numbers.slot_level:
                slots[column] = self._selection.num_rows
                continue
            slots[column] = sum(self._index.values_found(group, column) for group in range(len(groups)))
            if numbers.list_size >= 0:
                slots[column] = min(slots[column], self._selection.num_rows * numbers.list_size)
            elif self._selection.masks is not None:
                uncounted.append(column)
        counted = self._run(uncounted, lambda: [NO_OUTPUT] * len(uncounted), places=False)
        return slots | {column: record["total_kept_slots"] for column, record in counted.items()}

    def _run(self, columns: list[int], make_records: Any, *, places: bool) -> dict[int, dict[str, int]]:
        """The records of the columns that had no fault."""
        if not columns:
            return {}
        groups, home = self._selection.groups, self._results.stream
        pipeline = Pipeline(self._index, self._planner, self.names, home.device, self._budget_bytes)
        table = pipeline.run(
            columns,
            lambda: np.array([list(record.values()) for record in make_records()], np.int64),
            home,
            places=places,
        )
        sound, stored_rows = {}, sum(group.num_rows for group in groups)
        for column, words in zip(columns, table.tolist(), strict=True):
            record = dict(zip(COLUMN_FIELDS, words, strict=True))
            group, fault = divmod(record["fault"], 256)
            list_size = self._numbers[0][column].list_size
            if fault:
                self._give_up(column, group, list(FAULTS.values())[fault])
            elif record["total_rows"] != stored_rows:
                self._give_up(column, len(groups) - 1, FAULTS["rows"])
            elif list_size >= 0 and record["total_kept_slots"] != record["total_kept_rows"] * list_size:
                self._give_up(column, len(groups) - 1, FAULTS["list size"])
            else:
                sound[column] = record
        return sound


def _obstacle_in_schemas(field: Any, layouts: dict[Layout, RowGroup]) -> str | None:
    for layout, group in layouts.items():
        stored = layout.columns.get(field.name)
        if stored is None:
            return f"it is not stored in {group.file.path}"
        if stored.field.type != field.type:
            return f"its type is {stored.field.type} in {group.file.path}"
        if stored.numbers is None:
            return f"no kernel reads the type {field.type}"
    return None


def _failure_to_compile(results: Results) -> str | None:
    try:
        for kernel in KERNELS if results.device.kind == "cuda" else ():
            kernel.load(results.device)
    except (Error, RuntimeError, ImportError, OSError) as error:
        report_slow_path(
            reason := f"the kernels cannot be built for {results.device.model}: {error}", warn=True
        )
        return reason
    return None
