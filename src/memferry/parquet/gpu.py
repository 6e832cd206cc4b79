"""Decoding by the kernels."""

from collections.abc import Callable
from typing import Any

from memferry.parquet import nvcomp
from memferry.parquet.column import Column
from memferry.parquet.dataset import Selection
from memferry.parquet.obstacles import obstacles_to_kernels
from memferry.parquet.outputs import Output, blank_records, fault_in, slots_counted
from memferry.parquet.pages import PageIndex
from memferry.parquet.pipeline import Pipeline
from memferry.parquet.planner import Planner
from memferry.parquet.results import Results


class GpuDecoder:
    """Making one reads the page headers. `reasons` then holds the columns that must go to the host."""

    def __init__(
        self, selection: Selection, fields: list[Any], results: Results, trusted: bool, budget_bytes: int
    ) -> None:
        self._selection, self._results, self._budget_bytes = selection, results, budget_bytes
        self.reasons = obstacles_to_kernels(selection.groups, fields, results.device)
        self._fields = [field for field in fields if field.name not in self.reasons]
        self._names = [field.name for field in self._fields]
        if self._fields:
            self._plan(trusted)

    def _plan(self, trusted: bool) -> None:
        groups = self._selection.groups
        layouts = {group.file.layout for group in groups}
        stored = {layout: [layout.columns[name] for name in self._names] for layout in layouts}
        leaves = {layout: [column.leaves[0] for column in columns] for layout, columns in stored.items()}
        numbers = {layout: [column.numbers for column in columns] for layout, columns in stored.items()}
        self._numbers: list[list[Any]] = [numbers[group.file.layout] for group in groups]
        self._stored: list[Any] = stored[groups[-1].file.layout]
        self._index = PageIndex(groups, [leaves[group.file.layout] for group in groups])
        has_nvcomp = trusted and nvcomp.is_available(self._results.device)
        self._planner = Planner(self._index, self._numbers, self._selection.masks, has_nvcomp)
        for column, (group, reason) in self._planner.obstacles(self._budget_bytes).items():
            self._give_up(column, group, reason)

    def _give_up(self, column: int, group: int, reason: str) -> None:
        groups = self._selection.groups
        self.reasons[self._names[column]] = f"{groups[group].describe()}: {reason}" if group >= 0 else reason

    def decode(self) -> dict[str, Column]:
        """A column in which the kernels find a fault is added to `reasons`: pyarrow has the last word."""
        slots, outputs = self._count_slots(), []
        # The last wave's largest page is waited for with nothing else to do, so large columns go first.
        columns = sorted(
            [column for column in slots if self._names[column] not in self.reasons],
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
            self._names[column]: outputs[index].column(records, index)
            for index, column in enumerate(columns)
            if self._names[column] not in self.reasons
        }

    def _weight(self, column: int) -> int:
        group = self._selection.groups[-1]
        return group.file.footer.claim(group.index, self._stored[column].leaves.start)[1]

    def _count_slots(self) -> dict[int, int]:
        """The room that each column needs. Under a filter, only decoding the levels tells that of a list."""
        slots, uncounted = {}, []
        for column, name in enumerate(self._names):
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
        pipeline = Pipeline(self._planner, self._names, self._results.stream, places=places)
        # A column's bitmap is dropped if it has no nulls, and then was no part of the result.
        bitmap_bytes = min(len(columns) * (self._selection.num_rows // 8 + 8), self._budget_bytes // 2)
        records = pipeline.run(columns, make_records, self._budget_bytes - bitmap_bytes)
        stored_rows = sum(group.num_rows for group in self._selection.groups)
        for index, column in enumerate(columns):
            if fault := fault_in(records, index, stored_rows):
                self._give_up(column, *fault)
        return records
