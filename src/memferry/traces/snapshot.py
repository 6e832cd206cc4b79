"""A resource's blocks at the moment that explains its history: the last failure, or else the peak."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memferry.sizes import MiB, format_size
from memferry.traces.trace import History

NAMED_HOLDERS = 8
HOLDER_HEADINGS = ["Size", "Share", "Blocks", "Holder"]


@dataclass(frozen=True)
class Holder:
    name: str
    nbytes: int
    blocks: int


@dataclass(frozen=True)
class Layout:
    """The slabs that have live blocks, laid end to end, the largest first. Offsets count from the first."""

    slab_offsets: NDArray[np.int64]
    nbytes: int
    block_offsets: NDArray[np.int64]  # ascending
    block_sizes: NDArray[np.int64]
    block_holders: NDArray[np.intp]  # places in `Snapshot.holders`

    @property
    def largest_gap_bytes(self) -> int:
        starts = np.sort(np.concatenate([self.slab_offsets, self.block_offsets + self.block_sizes]))
        stops = np.sort(np.concatenate([self.slab_offsets, [self.nbytes], self.block_offsets]))[1:]
        return int((stops - starts).max(initial=0))


@dataclass(frozen=True)
class Snapshot:
    history: History
    index: int  # of the record
    failed: bool
    used_bytes: int
    idle_bytes: int  # in slabs with no live block
    holders: list[Holder]  # the largest first; one after NAMED_HOLDERS stands for all the rest
    layout: Layout

    @property
    def title(self) -> str:
        return f"{self.history.resource}: {'out of memory' if self.failed else 'peak use'}"

    @property
    def moment(self) -> str:
        return "the failure" if self.failed else "the peak"

    def holder_rows(self) -> list[list[str]]:
        """Cells to go under HOLDER_HEADINGS."""
        return [
            [
                format_size(one.nbytes),
                f"{one.nbytes / max(self.used_bytes, 1):.0%}",
                f"{one.blocks:,}",
                one.name,
            ]
            for one in self.holders
        ]

    def summary(self) -> list[str]:
        """Sentences on what happened."""
        history, record = self.history, self.history.records[self.index]
        used, gaps = format_size(self.used_bytes), self.layout.nbytes - self.used_bytes
        sentences = []
        if self.failed:
            asker = history.holders.get(int(record["holder"]), f"thread {record['thread']}")
            sentences.append(f"A request for {format_size(int(record['nbytes']))} failed, from {asker}.")
        sentences.append(
            f"At {self.moment}, {used} was in use (live blocks: {len(self.layout.block_sizes):,})."
        )
        if history.has_slabs:
            sentences.append(
                f"Of {format_size(int(record['reserved_bytes']))} reserved, {format_size(self.idle_bytes)} "
                f"was in idle slabs and {format_size(max(gaps, 0))} free beside live blocks; the largest gap "
                f"was {format_size(self.layout.largest_gap_bytes)}."
            )
        else:
            sentences.append("The log has no slabs or reserved bytes; the layout shows the addresses in use.")
        if not history.has_times:
            sentences.append(
                "Its times are missing or not hours:minutes:seconds, so the chart counts events."
            )
        return sentences + history.notes()


def take_snapshot(history: History) -> Snapshot:
    failed = len(history.failures) > 0
    index = int(history.failures[-1] if failed else history.used_bytes.argmax())
    starts, ends = history.lifetimes
    blocks = history.records[starts[(starts <= index) & (index < ends)]]
    blocks = blocks[np.argsort(blocks["address"])]
    holders, places = _rank_holders(history, blocks)
    layout = _lay_out(blocks, places, history.has_slabs)
    idle_bytes = max(int(history.records["reserved_bytes"][index]) - layout.nbytes, 0)
    return Snapshot(history, index, failed, int(history.used_bytes[index]), idle_bytes, holders, layout)


def _rank_holders(history: History, blocks: NDArray[Any]) -> tuple[list[Holder], NDArray[np.intp]]:
    """Also each block's place among them. Blocks with no Python line are grouped by size."""
    sizes = blocks["nbytes"].astype(np.int64)
    has_line = np.isin(blocks["holder"], list(history.holders))
    keys, groups = np.unique(np.where(has_line, blocks["holder"], -sizes), return_inverse=True)
    order = np.argsort(-np.bincount(groups, sizes), kind="stable")
    places = np.minimum(np.argsort(order), NAMED_HOLDERS)[groups]
    names = [
        history.holders[key] if key in history.holders else f"blocks of {format_size(-key)}"
        for key in keys[order[:NAMED_HOLDERS]].tolist()
    ]
    if len(keys) > NAMED_HOLDERS:
        names.append(f"all others ({len(keys) - NAMED_HOLDERS:,})")
    held = [sizes[places == place] for place in range(len(names))]
    return [Holder(name, int(own.sum()), len(own)) for name, own in zip(names, held, strict=True)], places


def _lay_out(blocks: NDArray[Any], places: NDArray[np.intp], has_slabs: bool) -> Layout:
    addresses, sizes = blocks["address"].astype(np.int64), blocks["nbytes"].astype(np.int64)
    if has_slabs:
        bases, firsts, slabs = np.unique(blocks["slab_address"], return_index=True, return_inverse=True)
        bases, slab_sizes = bases.astype(np.int64), blocks["slab_bytes"][firsts].astype(np.int64)
    else:
        # A gap larger than all that is in use is taken to lie between two of the driver's allocations.
        opens = np.ones(len(blocks), bool)
        opens[1:] = addresses[1:] - (addresses + sizes)[:-1] > max(int(sizes.sum()), 2 * MiB)
        bases, slabs = addresses[opens], np.cumsum(opens) - 1
        slab_sizes = np.maximum.reduceat(addresses + sizes, np.flatnonzero(opens)) - bases
    largest_first = np.argsort(-slab_sizes, kind="stable")
    slab_offsets = np.cumsum(slab_sizes[largest_first]) - slab_sizes[largest_first]
    offsets = slab_offsets[np.argsort(largest_first)][slabs] + addresses - bases[slabs]
    order = np.argsort(offsets)
    return Layout(slab_offsets, int(slab_sizes.sum()), offsets[order], sizes[order], places[order])
