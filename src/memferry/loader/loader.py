"""`Loader`."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from memferry.loader import budget, for_jax, outputs, state
from memferry.loader.ahead import TRAINING
from memferry.loader.checks import check_transform, whole_number
from memferry.loader.feed import Feed
from memferry.loader.frameworks import framework_named
from memferry.loader.plan import Plan
from memferry.loader.ranks import find_device, find_rank, require_same_job, warn_if_shared_by_workers
from memferry.loader.reading import Reader, find_survivors
from memferry.loader.waits import FeedStats, Tally
from memferry.parquet.dataset import Dataset
from memferry.parquet.sources import Source
from memferry.sizes import Size, parse_size


class Loader:
    """Batches from Parquet files, as dicts of arrays on a device. A thread reads ahead, within `max_bytes`.

    `source`, `filters`, `filesystem` and `trusted` are as in `read_parquet`. `columns` is a list of names, or
    a dict from an array's name to a column, a list of them to stack, or a `Feature`. `fill` stands for nulls:
    one value, or a dict by column or array. `batch_size` is for each rank. `transform` runs on each batch, in
    the loop's own thread.

    A batch is ready on the stream that is current when the loop takes it, and is never overwritten.
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        columns: outputs.Columns = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        fill: Any = None,
        filters: Any = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        max_bytes: Size | None = None,
        filesystem: Any = None,
        trusted: bool = False,
        device: Any = None,
        framework: str | None = "torch",
    ) -> None:
        self.batch_size, seed = whole_number("batch_size", batch_size, 1), whole_number("seed", seed)
        check_transform(transform)
        self.rank, self.world_size = find_rank(rank, world_size)
        self._follows_job, self._pid = rank is None and world_size is None, os.getpid()
        self.device = find_device(device)
        self._transform, self._framework = transform, framework
        framework_named(framework).check(np.dtype(np.uint8), self.device)
        allowed_bytes = None if max_bytes is None else parse_size(max_bytes, self.device.total_bytes)
        is_narrow = framework == "jax" and not sys.modules["jax"].config.jax_enable_x64
        index_dtype = np.dtype(np.int32 if is_narrow else np.int64)

        dataset = Dataset(source, filters=filters, filesystem=filesystem)
        made = outputs.resolve(dataset, columns, fill, index_dtype)
        for output in made:
            self._check_type(output)
        survivors = find_survivors(dataset, is_filtered=filters is not None)
        if not survivors:
            cause = "it has no rows" if filters is None else "no row passes the filters"
            raise ValueError(f"the source, which starts at {dataset.files[0].path}, is empty: {cause}")
        groups = [each.group for each in survivors]
        group_rows = np.array([each.rows for each in survivors], np.int64)
        self._plan = Plan(group_rows, self.batch_size, self.world_size, bool(drop_last), bool(shuffle), seed)
        if not self._plan.batch_count:
            warnings.warn(f"drop_last drops all {self._plan.rows:,} rows: no batch is full", stacklevel=2)
        reader = Reader(dataset, groups, group_rows, made, trusted)
        room = budget.divide(allowed_bytes, self.device.total_bytes, self._plan, groups, made)
        if framework == "jax":
            room = replace(room, slab_rows=min(room.slab_rows, for_jax.MOST_SLAB_BATCHES * self.batch_size))
        self._feed = Feed(self._plan, self.rank, reader, room, self.device, framework, index_dtype)
        self._identity = state.identity_of(survivors, self._plan)  # now, so that saving never needs the files
        self._tally = Tally(("read", "batch", TRAINING))
        self._epoch, self._delivered, self._is_restored = 0, 0, False
        self._turn, self._open_passes = object(), 0

    def __repr__(self) -> str:
        return f"<Loader of {len(self):,} batches on {self.device}, rank {self.rank} of {self.world_size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Loader cannot be pickled or copied; make one for each rank, loop over it with no DataLoader, "
            "and save its state_dict()"
        )

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        return self._plan.batch_count

    def __iter__(self) -> Iterator[Any]:
        if self._follows_job:
            require_same_job(self.rank, self.world_size)
        warn_if_shared_by_workers(self._pid)
        # Some trainers stop at len(), and never ask for the end of a pass.
        if self._delivered == len(self) > 0 and not self._is_restored:
            self._epoch, self._delivered = self._epoch + 1, 0
        epoch, index, turn = self._epoch, self._delivered if self._is_restored else 0, self._turn
        transform, tally = self._transform, self._tally
        with self._open_pass(), closing(self._feed.batches(epoch, index, tally)) as batches:
            for batch in batches:
                if transform is not None:
                    batch = transform(batch)
                index += 1
                tally.batches += 1
                if self._turn is turn:
                    self._epoch, self._delivered, self._is_restored = epoch, index, False
                yield batch
        if self._turn is turn:
            self._epoch, self._delivered, self._is_restored = epoch + 1, 0, False

    @property
    def num_rows(self) -> int:
        """That pass the filters, on all ranks together."""
        return self._plan.rows

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def sampler(self) -> "Loader":
        """The loader itself, for trainers that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Naming the current epoch keeps a restored position."""
        epoch = whole_number("epoch", epoch, 0)
        is_under_way = self._open_passes and self._delivered < len(self)
        if epoch != self._epoch or not (self._is_restored or is_under_way):
            self._move_to(epoch, 0, is_restored=False)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch. It is small, JSON-able and the same on every rank."""
        position = {
            "window_rows": self._feed.budget.window_rows,
            "epoch": self._epoch,
            "batches": self._delivered,
        }
        return self._identity | position

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. Raises ValueError if the order would differ."""
        epoch, delivered, window_rows = state.counts_in(saved, self._identity, len(self))
        room = self._feed.budget
        if self._plan.shuffle:
            if window_rows > room.most_window_rows:
                raise ValueError(
                    f"the state was shuffled in windows of {window_rows:,} rows, and this loader has room "
                    f"for {room.most_window_rows:,}; raise max_bytes"
                )
            self._feed = replace(self._feed, budget=replace(room, window_rows=window_rows))
        self._move_to(epoch, delivered, is_restored=True)

    def stats(self) -> FeedStats:
        """Whether the loop waited, and on which stage: "read", "batch" or "training"."""
        return self._tally.stats()

    @contextmanager
    def _open_pass(self) -> Iterator[None]:
        self._open_passes += 1
        try:
            yield
        finally:
            self._open_passes -= 1

    def _move_to(self, epoch: int, delivered: int, *, is_restored: bool) -> None:
        self._epoch, self._delivered, self._is_restored = epoch, delivered, is_restored
        self._turn = object()  # a pass that is under way no longer moves the position

    def _check_type(self, output: outputs.Output) -> None:
        try:
            framework_named(self._framework).check(output.dtype, self.device)
        except TypeError as error:
            raise TypeError(f"{output.name!r}: {error}; mf.Feature(..., dtype=) converts it") from error
