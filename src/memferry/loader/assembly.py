"""Filling slabs from one window after another. A slab at the seam is filled by both."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from memferry.arrays.array import Array
from memferry.arrays.dtypes import DType
from memferry.loader.kernels.records import BATCH_FIELDS
from memferry.loader.outputs import Form, Input, Output
from memferry.loader.placing import RUN_BYTES, RUN_DTYPE, Placer
from memferry.loader.plan import Share, Window
from memferry.loader.slabs import Maker, Slab
from memferry.parquet.column import Column
from memferry.system.profiling import profiled

_TOTAL, _VALUES = BATCH_FIELDS.index("total"), BATCH_FIELDS.index("values")


@dataclass
class _Draft:
    """A slab that is not complete. The size of a ragged output is known only once all its rows are."""

    slab: Slab
    runs: dict[str, Array] = field(default_factory=dict)
    elements: list[Array] = field(default_factory=list)  # what the runs point into

    def address(self, output: Output) -> int:
        is_ragged = output.form is Form.RAGGED
        return self.runs[output.name].ptr if is_ragged else self.slab.parts[output.name][0].view.address


class Assembler:
    """For one pass over a share, from the batch that starts at `position`."""

    def __init__(
        self,
        outputs: list[Output],
        offset_dtype: DType,
        share: Share,
        position: int,
        slab_rows: int,
        maker: Maker,
    ) -> None:
        self._outputs, self._offset_dtype = outputs, offset_dtype
        self._share, self._opened_to, self._slab_rows = share, position, slab_rows
        self._maker, self._placer = maker, Placer(maker.stream)
        self._drafts: list[_Draft] = []

    @profiled
    def add(self, window: Window, columns: dict[Input, Column]) -> list[Slab]:
        """Returns the slabs that are now complete, once the device has filled them."""
        with self._maker.allocating():
            while self._opened_to < min(window.stop, self._share.end):
                self._drafts.append(self._open())
            drafts = self._drafts
            places = self._placer.places(window, drafts[0].slab.start, self._share.end, self._slab_rows)
            for output in self._outputs:
                own, addresses = (
                    [columns[each] for each in output.inputs],
                    [each.address(output) for each in drafts],
                )
                if (elements := self._placer.place(output, own, places, addresses)) is not None:
                    for draft in drafts:
                        draft.elements.append(elements)
            complete = [draft for draft in drafts if draft.slab.stop <= window.stop]
            self._drafts = drafts[len(complete) :]
            for output in self._outputs:
                if output.form is Form.RAGGED and complete:
                    self._gather(output, complete)
        self._placer.settle()
        return [draft.slab for draft in complete]

    def _open(self) -> _Draft:
        start, stop = self._opened_to, min(self._opened_to + self._slab_rows, self._share.end)
        self._opened_to, rows = stop, stop - start
        draft = _Draft(slab := Slab(start, stop, self._share.batch_sizes(start, stop)))
        for output in self._outputs:
            if output.form is Form.RAGGED:
                draft.runs[output.name] = self._placer.empty((rows, 2), RUN_DTYPE)
            dtype = self._offset_dtype if output.form is Form.RAGGED else output.dtype
            slab.parts[output.name] = [self._maker.allocate((rows, *output.row_shape), dtype, slab.sizes)]
        return draft

    def _gather(self, output: Output, drafts: list[_Draft]) -> None:
        """Turn a ragged output's runs into offsets and values."""
        described = []
        for draft in drafts:
            runs, offsets = draft.address(output), draft.slab.parts[output.name][0].view.address
            described += [
                (runs + row * RUN_BYTES, rows, offsets + row * self._offset_dtype.itemsize, 0, 0)
                for row, rows in zip(accumulate(draft.slab.sizes, initial=0), draft.slab.sizes, strict=False)
            ]
        batches, first = self._placer.number_runs(np.array(described), self._offset_dtype), 0
        if batches[:, _TOTAL].max() > np.iinfo(self._offset_dtype).max:
            raise ValueError(
                f"a batch of {output.name!r} has too many values for {self._offset_dtype} offsets"
            )
        for draft in drafts:
            own, first = batches[first : first + len(draft.slab.sizes)], first + len(draft.slab.sizes)
            totals = own[:, _TOTAL]
            values = self._maker.allocate((int(totals.sum()),), output.dtype, totals.tolist())
            own[:, _VALUES] = values.view.address + (totals.cumsum() - totals) * output.dtype.itemsize
            draft.slab.parts[output.name].insert(0, values)
        self._placer.copy_runs(batches, self._offset_dtype, output.dtype)
