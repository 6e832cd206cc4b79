"""The tuned baseline: pyarrow decodes on a thread pool, and each buffer is pinned and uploaded."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memferry as mf
from memferry.cli.bench.measure import Contender, require_equal, require_torch
from memferry.sizes import MiB
from memferry.system.limits import cpu_share

TASK_BYTES = 8 * MiB  # decoded; smaller tasks and uploads lose their time to the GIL

Uploads = list[tuple[Any, Any]]  # each buffer, and its copy


class Baseline:
    """It is spared joining the chunks of a column, which memferry does."""

    def __init__(self, source: Path, device: mf.Device) -> None:
        self._paths = sorted(source.iterdir()) if source.is_dir() else [source]
        self._threads = ThreadPoolExecutor(cpu_share())
        self._torch = require_torch(device) if device.kind == "cuda" else None
        if self._torch is not None:
            self._torch.set_num_threads(1)  # the pool's threads fill the cores already
            warnings.filterwarnings("ignore", "The given buffer is not writable")

    def contender(self) -> Contender:
        """Tasks by column where there is one large file: `read_table` takes three times as long."""
        if len(self._paths) > 1:
            way = self._by_file
        else:
            way = self._by_column if self._paths[0].stat().st_size > MiB else self._at_once
        return Contender(partial(self._run, way), lambda: None, self._check)

    def _run(self, way: Callable[[], list[Uploads]], _: None) -> list[Uploads]:
        uploads = way()
        if self._torch is not None:
            self._torch.cuda.synchronize()
        return uploads

    def _check(self, uploads: list[Uploads]) -> None:
        for buffer, copied in uploads[0] + uploads[-1]:
            require_equal(mf.to_host(copied, framework="numpy"), np.frombuffer(buffer, np.uint8))

    def _upload(self, columns: list[Any]) -> Uploads:
        buffers = [
            buffer for column in columns for chunk in column.chunks for buffer in chunk.buffers() if buffer
        ]
        if self._torch is None:
            return [(buffer, np.frombuffer(buffer, np.uint8).copy()) for buffer in buffers]
        as_tensor, uint8 = self._torch.frombuffer, self._torch.uint8
        return [
            (buffer, as_tensor(buffer, dtype=uint8).pin_memory().cuda(non_blocking=True))
            for buffer in buffers
        ]

    def _at_once(self) -> list[Uploads]:
        return [self._upload(_read_whole(self._paths[0]).columns)]

    def _by_file(self) -> list[Uploads]:
        table = pa.concat_tables(self._threads.map(_read_whole, self._paths))
        return list(
            self._threads.map(
                lambda column: self._upload([pa.chunked_array([column.combine_chunks()])]), table.columns
            )
        )

    def _by_column(self) -> list[Uploads]:
        path, readers = self._paths[0], dict[int, Any]()
        metadata = pq.read_metadata(path)

        def work(task: tuple[range, int]) -> Uploads:
            if (thread := threading.get_ident()) not in readers:
                readers[thread] = pq.ParquetFile(path, metadata=metadata, pre_buffer=False).reader
            return self._upload(
                readers[thread].read_row_groups(list(task[0]), [task[1]], use_threads=False).columns
            )

        groups, first = range(metadata.num_row_groups), metadata.row_group(0)
        step = max(TASK_BYTES // max(first.num_rows * 8, first.total_byte_size // first.num_columns), 1)
        tasks = [
            (groups[start : start + step], leaf)
            for start in groups[::step]
            for leaf in range(first.num_columns)
        ]
        return list(self._threads.map(work, tasks))


def _read_whole(path: Path) -> Any:
    return pq.ParquetFile(path, pre_buffer=False).read(use_threads=False)
