"""Which columns the kernels can decode, and decoding them."""

import functools
from collections.abc import Callable
from typing import Any

from memferry.backends.device import Device
from memferry.errors import report_slow_path
from memferry.parquet import launch, nvcomp
from memferry.parquet.column import Column
from memferry.parquet.dataset import Selection
from memferry.parquet.file import RowGroup
from memferry.parquet.layout import Layout
from memferry.parquet.outputs import Output, blank_records, fault_in, slots_counted
from memferry.parquet.pages import PageIndex
from memferry.parquet.pipeline import KERNELS, Pipeline
from memferry.parquet.planner import Planner
from memferry.parquet.results import Results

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
        if self._fields and (obstacle := _failure_to_compile(results.device)):
            self.reasons |= {field.name: obstacle for field in self._fields}
            self._fields = []
        self.names = [field.name for field in self._fields]
        if not self._fields:
            return
        stored = {layout: [layout.columns[name] for name in self.names] for layout in layouts}
        leaves = {layout: [column.leaves[0] for column in columns] for layout, columns in stored.items()}
        numbers = {layout: [column.numbers for column in columns] for layout, columns in stored.items()}
        self._numbers: list[list[Any]] = [numbers[group.file.layout] for group in groups]
        self._stored: list[Any] = stored[groups[-1].file.layout]
        self._index = PageIndex(groups, [leaves[group.file.layout] for group in groups])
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
        groups = self._selection.groups
        self.reasons[self.names[column]] = f"{groups[group].describe()}: {reason}" if group >= 0 else reason

    def decode(self) -> dict[str, Column]:
        """A column in which the kernels find a fault is added to `reasons`: pyarrow has the last word."""
        slots, outputs = self._count_slots(), []
        # The last wave's largest page is waited for with nothing else to do, so large columns go first.
        columns = sorted(
            [column for column in slots if self.names[column] not in self.reasons],
            key=self._weight,
            reverse=True,
        )

        def allocate() -> Any:
            records, rows = blank_records(len(columns)), self._selection.num_rows
            for index, column in enumerate(columns):
                field, stored = self._fields[column], self._stored[column]
                # Writers differ in what they count as a null in a list.
                if stored.numbers.slot_level:
                    has_nulls = stored.numbers.element.nullable
                else:
                    has_nulls = field.nullable and not self._index.claims_no_nulls(column)
                outputs.append(Output(field, stored, rows, slots[column], has_nulls, self._results))
                outputs[index].describe(records, index)
            return records

        records = self._run(columns, allocate, places=True)
        return {
            self.names[column]: outputs[index].column(records, index)
            for index, column in enumerate(columns)
            if self.names[column] not in self.reasons
        }

    def _weight(self, column: int) -> int:
        group = self._selection.groups[-1]
        return group.file.footer.claim(group.index, self._stored[column].leaves.start)[1]

    def _count_slots(self) -> dict[int, int]:
        """The room that each column needs. Under a filter, only decoding the levels tells that of a list."""
        slots, uncounted = {}, []
        for column, name in enumerate(self.names):
            numbers = self._numbers[0][column]
            if name in self.reasons:
                continue
            if not numbers.slot_level:
                slots[column] = self._selection.num_rows
                continue
            slots[column] = self._index.values_found(column)
            if numbers.list_size >= 0:
                slots[column] = min(slots[column], self._selection.num_rows * numbers.list_size)
            elif self._selection.masks is not None:
                uncounted.append(column)
        records = self._run(uncounted, lambda: blank_records(len(uncounted)), places=False)
        return slots | {column: slots_counted(records, index) for index, column in enumerate(uncounted)}

    def _run(self, columns: list[int], make_records: Callable[[], Any], *, places: bool) -> Any:
        if not columns:
            return None
        pipeline = Pipeline(self._planner, self.names, self._results.stream, places=places)
        # A column's bitmap is dropped if it has no nulls, and then was no part of the result.
        bitmap_bytes = min(len(columns) * (self._selection.num_rows // 8 + 8), self._budget_bytes // 2)
        records = pipeline.run(columns, make_records, self._budget_bytes - bitmap_bytes)
        stored_rows = sum(group.num_rows for group in self._selection.groups)
        for index, column in enumerate(columns):
            if fault := fault_in(records, index, stored_rows):
                self._give_up(column, *fault)
        return records


def _obstacle_in_schemas(field: Any, layouts: dict[Layout, RowGroup]) -> str | None:
    for layout, group in layouts.items():
        stored = layout.columns.get(field.name)
        if stored is None:
            return f"it is not stored in {group.file.path}"
        if stored.field is not field and stored.field.type != field.type:
            return f"its type is {stored.field.type} in {group.file.path}"
        if stored.numbers is None:
            return f"no kernel reads the type {field.type}"
    return None


@functools.cache
def _failure_to_compile(device: Device) -> str | None:
    try:
        for kernel in KERNELS if device.kind == "cuda" else ():
            kernel.load(device)
    except Exception as error:  # Triton has no one type for a card that it cannot compile for
        report_slow_path(reason := f"the kernels cannot be built for {device.model}: {error}", warn=True)
        return reason
    return None
