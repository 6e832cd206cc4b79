"""What the Loader is timed against: the loop that most people write, and the fastest that we could."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from memferry.cli.bench.loader.table import ClickLog
from memferry.cli.bench.tables import DENSE, SPARSE
from memferry.system.limits import cpu_share

WINDOW_FILES = 4


def _tensor(torch: Any, column: Any) -> Any:
    return torch.from_numpy((column.fill_null(0) if column.null_count else column).to_numpy())


def stacked(torch: Any, batch: dict[str, Any]) -> dict[str, Any]:
    dense, sparse = (torch.stack([batch[name] for name in names], 1) for names in (DENSE, SPARSE))
    return {"label": batch["label"], "dense": dense, "sparse": sparse}


def plain_batches(log: ClickLog, batch_size: int) -> Iterator[dict[str, Any]]:
    """It is spared the shuffle."""
    torch = log.torch
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    for path in log.paths:
        for rows in pq.ParquetFile(path).iter_batches(batch_size):
            moved = {name: _tensor(torch, rows[name]).to(log.device.name) for name in rows.column_names}
            yield stacked(torch, moved)


class TunedLoader:
    """A thread for each core decodes column chunks, pins them and uploads. The device stacks and shuffles.

    DataLoader workers would do those two on the cores, which are the bottleneck, and add two copies.
    """

    def __init__(self, log: ClickLog, batch_size: int) -> None:
        self._torch, self._place, self._batch_size = log.torch, log.device.name, batch_size
        self._footers = {path: pq.read_metadata(path) for path in log.paths}
        # The pool's threads fill the cores already.
        self._threads = ThreadPoolExecutor(cpu_share(), initializer=log.torch.set_num_threads, initargs=(1,))
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        torch, paths = self._torch, list(self._footers)
        paths = [paths[index] for index in torch.randperm(len(paths))]
        windows = [paths[start : start + WINDOW_FILES] for start in range(0, len(paths), WINDOW_FILES)]
        upcoming = self._start(windows[0])
        for following in [*windows[1:], []]:
            (columns, uploads), upcoming = upcoming, self._start(following)
            for upload in uploads:
                upload.result()
            rows = {name: stack.T.contiguous() for name, stack in columns.items()}
            rows["label"] = rows["label"][:, 0]
            for chosen in torch.randperm(len(rows["label"]), device=self._place).split(self._batch_size):
                yield {name: stack.index_select(0, chosen) for name, stack in rows.items()}

    def _start(self, paths: list[Path]) -> tuple[dict[str, Any], list[Future[None]]]:
        torch, sizes = self._torch, [self._footers[path].num_rows for path in paths]
        columns, uploads = {}, []
        for stack, names, dtype in (
            ("sparse", SPARSE, torch.int64),
            ("dense", DENSE, torch.float32),
            ("label", ["label"], torch.int32),
        ):
            columns[stack] = torch.empty((len(names), sum(sizes)), dtype=dtype, device=self._place)
            for index in reversed(range(len(names))):  # the slowest to decode go first
                targets = zip(paths, columns[stack][index].split(sizes), strict=True)
                uploads += [self._threads.submit(self._upload, names[index], *target) for target in targets]
        return columns, uploads

    def _upload(self, name: str, path: Path, target: Any) -> None:
        file = pq.ParquetFile(path, metadata=self._footers[path], pre_buffer=False)
        values = _tensor(self._torch, file.read([name], use_threads=False)[name])
        target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)
