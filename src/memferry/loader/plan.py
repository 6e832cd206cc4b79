"""Which rows each rank reads in an epoch, and how they fall into batches. Integers only.

The row groups are laid end to end in the epoch's order, and each rank takes one stretch: its share. A share
is read a window at a time, and the rows of a window are shuffled among themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from memferry.loader.mixing import key_of, permuted_into, spread_order

_GROUP_ORDER, _CUT, _WINDOW = range(3)  # what a key is for


class Piece(NamedTuple):
    """Rows [start, stop) of a row group or, with a key, of a shuffle of it, so as to draw on all of it."""

    group: int
    start: int
    stop: int
    key: int | None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def mask(self, group_rows: int) -> np.ndarray[Any, Any]:
        if self.key is not None and self.rows < group_rows:
            return np.asarray(permuted_into(group_rows, self.key, self.start, self.stop))
        chosen = np.zeros(group_rows, bool)
        chosen[self.start : self.stop] = True
        return chosen


@dataclass(frozen=True)
class Window:
    """Pieces whose rows take the positions [start, stop) of a share, shuffled by `key` if there is one."""

    pieces: list[Piece]
    start: int
    stop: int
    key: int | None


@dataclass(frozen=True)
class Share:
    """One rank's part of every epoch."""

    rank: int
    first: int  # among the epoch's rows
    rows: int
    end: int  # the positions from here on are dropped
    batch_size: int
    batch_count: int

    def start_of(self, batch: int) -> int:
        """A rank that would be one batch short halves its last one."""
        if batch == self.batch_count - 1 and batch * self.batch_size == self.end:
            return self.end - self.batch_size // 2
        return min(batch * self.batch_size, self.end)

    def batch_sizes(self, start: int, stop: int) -> list[int]:
        """Of the batches between two of their boundaries."""
        cuts, last = list(range(start, stop, self.batch_size)), self.start_of(self.batch_count - 1)
        if cuts[-1] < last < stop:
            cuts.append(last)
        return [later - earlier for earlier, later in pairwise([*cuts, stop])]


@dataclass(frozen=True, eq=False)
class Plan:
    group_rows: np.ndarray[Any, Any]  # none is 0
    batch_size: int
    world_size: int
    drop_last: bool
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        if self.rows < self.world_size:
            raise ValueError(f"there are fewer rows ({self.rows:,}) than ranks ({self.world_size:,})")
        if self.batch_count > self.rows // self.world_size:
            raise ValueError(
                f"{self.rows:,} rows cannot give {self.world_size:,} ranks the same number of batches of 1; "
                "use a larger batch_size, or drop_last=True"
            )

    @cached_property
    def rows(self) -> int:
        return int(self.group_rows.sum())

    @property
    def largest_share(self) -> int:
        return -(-self.rows // self.world_size)

    @cached_property
    def batch_count(self) -> int:
        """On every rank."""
        if self.drop_last:
            return self.rows // self.world_size // self.batch_size
        return -(-self.largest_share // self.batch_size)

    def share(self, rank: int) -> Share:
        each, spare = divmod(self.rows, self.world_size)
        rows = each + (rank < spare)
        end = min(rows, self.batch_count * self.batch_size)
        return Share(rank, rank * each + min(rank, spare), rows, end, self.batch_size, self.batch_count)

    def windows(self, share: Share, epoch: int, position: int, window_rows: int) -> Iterator[Window]:
        """Those that hold the share's rows from `position` on. None has more than `window_rows`."""
        # Unshuffled, the windows have no bearing on the order, so they can leave out all that is not wanted.
        start, stop = (0, share.rows) if self.shuffle else (position, share.end)
        pieces = self._pieces(epoch, share.first + start, share.first + stop, window_rows)
        for chosen in _packed(pieces, stop - start, window_rows):
            end = start + sum(piece.rows for piece in chosen)
            if max(start, position) < min(end, share.end):
                yield Window(chosen, start, end, self._key(_WINDOW, epoch, share.rank, start))
            start = end

    def _key(self, purpose: int, *parts: int) -> int | None:
        return key_of(purpose, self.seed, *parts) if self.shuffle else None

    def _pieces(self, epoch: int, first: int, last: int, most_rows: int) -> Iterator[Piece]:
        count, key = len(self.group_rows), self._key(_GROUP_ORDER, epoch)
        order = np.arange(count) if key is None else spread_order(count, key)
        edges = np.concatenate([[0], np.cumsum(self.group_rows[order])])
        for turn in range(np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, last)):
            group, edge = int(order[turn]), int(edges[turn])
            start = max(first, edge) - edge
            rows = min(last, int(edges[turn + 1])) - edge - start
            parts = -(-rows // most_rows)
            for part in range(parts):
                bounds = start + rows * part // parts, start + rows * (part + 1) // parts
                yield Piece(group, *bounds, self._key(_CUT, epoch, group))


def _packed(pieces: Iterator[Piece], rows_left: int, most_rows: int) -> Iterator[list[Piece]]:
    """Windows of about one size: a small last one would be poorly mixed."""
    chosen: list[Piece] = []
    rows = 0
    for piece in pieces:
        windows_left = -(-rows_left // most_rows)
        is_past_even = (2 * rows + piece.rows) * windows_left > 2 * rows_left
        if chosen and (rows + piece.rows > most_rows or is_past_even):
            yield chosen
            chosen, rows, rows_left = [], 0, rows_left - rows
        chosen.append(piece)
        rows += piece.rows
    if chosen:
        yield chosen
