"""Dividing `max_bytes` among decoding, the window that is being read, and the batches that wait."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memferry.errors import report_slow_path
from memferry.loader.outputs import Form, Input, Output
from memferry.loader.placing import RUN_BYTES
from memferry.loader.plan import Plan
from memferry.parquet.file import RowGroup
from memferry.sizes import GiB, KiB, MiB, format_size

USUAL_BYTES, LARGEST_DEFAULT_BYTES = 6 * GiB, 16 * GiB
SCRATCH_SHARE, MOST_SCRATCH_BYTES = 4, 1536 * MiB  # one part in so many is for decoding
SMALLEST_RECYCLED_BYTES = 128 * MiB  # the default pool keeps smaller windows itself
# A slab is one allocation for several small batches, which then cost the training thread a view each.
SLAB_BYTES, SLAB_BATCHES = 16 * MiB, 256
# At the seams of two windows, and the one that the training loop still holds.
SPARE_SLABS = 4
# A window mixes an eighth of the row groups, within these bounds.
FEWEST_MIXED, MOST_MIXED = 16, 256
PLACE_BYTES, OFFSET_BYTES = 8, 8


@dataclass(frozen=True)
class Budget:
    window_rows: int
    most_window_rows: int  # that the bytes allow, for a saved state that was shuffled in larger windows
    slab_rows: int
    scratch_bytes: int
    recycled_bytes: int  # what one read leaves for the next


class _Costs:
    """The most that some number of rows can take, whichever row groups they come from."""

    def __init__(self, row_bytes: np.ndarray[Any, Any], group_rows: np.ndarray[Any, Any]) -> None:
        dearest_first = np.argsort(-row_bytes, kind="stable")
        self._rows = np.r_[0, np.cumsum(group_rows[dearest_first])]
        self._bytes = np.r_[0, np.cumsum((row_bytes * group_rows)[dearest_first])]

    def of(self, rows: int) -> int:
        return round(float(np.interp(rows, self._rows, self._bytes)))

    def rows_within(self, nbytes: int) -> int:
        return int(np.interp(nbytes + 0.5, self._bytes, self._rows))


def divide(
    max_bytes: int | None, device_bytes: int, plan: Plan, groups: list[RowGroup], outputs: list[Output]
) -> Budget:
    read = np.full(len(groups), float(PLACE_BYTES))
    made = [_row_bytes(output, groups, read) for output in outputs]
    widest = max(float(np.max(each)) for each in made)
    batches = _Costs(np.zeros(len(groups)) + sum(made), plan.group_rows)
    # One window is being read and placed while the batches of the one before are used.
    windows = _Costs(read + 2 * sum(made), plan.group_rows)
    batch_rows = min(plan.batch_size, plan.largest_share)
    group_rows = min(int(plan.group_rows.max()), plan.largest_share)

    def needed(window_rows: int) -> int:
        kept = windows.of(window_rows) + SPARE_SLABS * batches.of(batch_rows)
        return kept * SCRATCH_SHARE // (SCRATCH_SHARE - 1) + KiB

    least_bytes = needed(-(-batch_rows // 4))
    if max_bytes is None:
        max_bytes = max(_default_bytes(needed(4 * group_rows), device_bytes, plan), needed(batch_rows))
    if max_bytes < least_bytes:
        raise ValueError(
            f"max_bytes is {max_bytes:,}, but reading and holding batches of {batch_rows:,} rows "
            f"({format_size(batches.of(batch_rows))} each) takes at least {least_bytes:,}; "
            "raise it, or lower batch_size"
        )
    mixed = min(max(len(groups) // 8, FEWEST_MIXED), MOST_MIXED)
    wanted_rows = max(int(np.sort(plan.group_rows)[-mixed:].sum()), 4 * batch_rows)
    scratch_bytes = min(max_bytes // SCRATCH_SHARE, MOST_SCRATCH_BYTES)
    within_share = batches.rows_within(max_bytes // (16 * SPARE_SLABS))
    slab_batches = min(int(SLAB_BYTES / max(widest, 1)), within_share, wanted_rows // 4) // plan.batch_size
    slab_rows = plan.batch_size * max(1, min(slab_batches, SLAB_BATCHES))
    spare_bytes = SPARE_SLABS * batches.of(min(slab_rows, plan.largest_share))
    most_rows = max(1, windows.rows_within(max_bytes - scratch_bytes - spare_bytes))
    if most_rows < group_rows:
        report_slow_path(
            f"a row group of {group_rows:,} rows does not fit the loader's {format_size(max_bytes)}, so it "
            f"is decoded once for each {most_rows:,}; raise max_bytes, or write smaller row groups",
            warn=True,
        )
    window_rows = min(wanted_rows, most_rows, plan.largest_share)
    read_bytes = _Costs(read, plan.group_rows).of(window_rows)
    recycled_bytes = read_bytes + scratch_bytes if read_bytes >= SMALLEST_RECYCLED_BYTES else 0
    return Budget(window_rows, most_rows, slab_rows, scratch_bytes, recycled_bytes)


def _default_bytes(wanted_bytes: int, device_bytes: int, plan: Plan) -> int:
    """The budget bears on the order. So a device's share is rounded, and ranks do not go by their devices."""
    nbytes = min(max(wanted_bytes, USUAL_BYTES), LARGEST_DEFAULT_BYTES)
    quarter_bytes = 1 << (device_bytes // 4).bit_length() >> 1
    return nbytes if plan.world_size > 1 else min(nbytes, quarter_bytes)


def _row_bytes(output: Output, groups: list[RowGroup], read: np.ndarray[Any, Any]) -> Any:
    """What a row of each group takes in the batches. What it takes while it is read is added to `read`."""
    itemsize = output.dtype.itemsize
    if output.form is Form.CELLS:
        read += sum(each.dtype.itemsize + 1 / 8 for each in output.inputs)
        return output.width * itemsize
    lengths = np.array([_mean_length(output.inputs[0], group) for group in groups])
    read += OFFSET_BYTES + lengths * (output.inputs[0].dtype.itemsize + 1 / 8)
    if output.form is Form.PADDED:
        read += lengths * itemsize
        return output.width * itemsize
    # The values are also held in the file's order, until the last batch that draws on them is complete.
    return OFFSET_BYTES + RUN_BYTES + 2 * lengths * itemsize


def _mean_length(source: Input, group: RowGroup) -> float:
    stored = group.file.layout.columns.get(source.name)
    count = 0 if stored is None else group.file.footer.claim(group.index, stored.leaves[0])[0]
    return float(max(count / group.num_rows, getattr(source.field.type, "list_size", 0)))
