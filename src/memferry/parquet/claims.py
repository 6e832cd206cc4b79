"""Checking a footer's counts before pyarrow sees them, as it takes memory for all that is claimed."""

from memferry.errors import FormatError
from memferry.parquet.file import RowGroup
from memferry.parquet.pages import PageIndex
from memferry.sizes import KiB

_PLAUSIBLE_VALUES = 64  # to a byte; a chunk that claims more has its page headers counted


def check_column(group: RowGroup, name: str) -> None:
    stored = group.file.layout.columns[name]
    for leaf, repeated in zip(stored.leaves, stored.repeated, strict=True):
        if fault := _fault_in(group, leaf, repeated):
            raise FormatError(f"{group.describe(name)}: {fault}")


def check_rows(group: RowGroup) -> None:
    """For what needs only their number. Any sound column bears it out."""
    faults = []
    for name, stored in group.file.layout.columns.items():
        if not (fault := _fault_in(group, stored.leaves.start, stored.repeated[0])):
            return
        faults.append(f"{group.describe(name)}: {fault}")
    if faults:
        raise FormatError(faults[0])


def _fault_in(group: RowGroup, leaf: int, repeated: bool) -> str | None:
    fault = group.file.footer.fault_in(group.index, leaf, repeated)
    count, nbytes = group.file.footer.claim(group.index, leaf)
    if fault or count <= _PLAUSIBLE_VALUES * (nbytes + KiB):
        return fault
    found = PageIndex([group], [[leaf]]).values_found(0)
    return None if found >= count else f"it claims {count:,} values, and its pages hold {found:,}"
