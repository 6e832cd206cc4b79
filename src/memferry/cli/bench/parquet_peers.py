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
from memferry.cli.bench.measure import Contender, gpu_torch, require_equal
from memferry.system.limits import cpu_share

MOST_CHUNK_TASKS = 4000  # beyond this a task for each chunk only loses time to the GIL

Uploads = list[tuple[Any, Any]]  # each buffer, and its copy


class Baseline:
    """It is spared joining the chunks of a column, which memferry does."""

    def __init__(self, source: Path, device: mf.Device) -> None:
        self._source = source
        self._paths = sorted(source.iterdir()) if source.is_dir() else [source]
        self._threads = ThreadPoolExecutor(cpu_share())
        self._torch = gpu_torch(device)
        if device.kind == "cuda" and self._torch is None:
            raise ImportError(
                "the baseline needs a PyTorch that can use the GPU: install memferry's [torch] extra"
            )
        if self._torch is not None:
            self._torch.set_num_threads(1)  # the pool's threads fill the cores already
            warnings.filterwarnings("ignore", "The given buffer is not writable")
        pa.set_cpu_count(cpu_share())

    def contenders(self) -> dict[str, Contender]:
        ways: dict[str, Callable[[], list[Uploads]]] = {
            "read_table": self._whole,
            "by row group": self._by_group,
        }
        first = pq.read_metadata(self._paths[0])
        if first.num_columns * first.num_row_groups * len(self._paths) <= MOST_CHUNK_TASKS:
            ways["by chunk"] = self._by_chunk
        return {
            f"pyarrow, {name}": Contender(partial(self._run, way), lambda: None, self._check)
            for name, way in ways.items()
        }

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

    def _map(self, work: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return [work(items[0])] if len(items) == 1 else list(self._threads.map(work, items))

    def _whole(self) -> list[Uploads]:
        return self._map(lambda column: self._upload([column]), pq.read_table(self._source).columns)

    def _by_group(self) -> list[Uploads]:
        if len(self._paths) > 1:
            return self._map(
                lambda path: self._upload(pq.ParquetFile(path).read(use_threads=False).columns), self._paths
            )
        return self._in_tasks(lambda metadata: [None])

    def _by_chunk(self) -> list[Uploads]:
        return self._in_tasks(lambda metadata: [[leaf] for leaf in range(metadata.num_columns)])

    def _in_tasks(self, leaves_of: Callable[[Any], list[Any]]) -> list[Uploads]:
        readers: dict[tuple[int, Path], Any] = {}

        def work(task: tuple[Path, Any, int, Any]) -> Uploads:
            path, metadata, group, leaves = task
            if (key := (threading.get_ident(), path)) not in readers:
                readers[key] = pq.ParquetFile(path, metadata=metadata, pre_buffer=False).reader
            return self._upload(readers[key].read_row_group(group, leaves, use_threads=False).columns)

        footers = {path: pq.read_metadata(path) for path in self._paths}
        return self._map(
            work,
            [
                (path, metadata, group, leaves)
                for path, metadata in footers.items()
                for group in range(metadata.num_row_groups)
                for leaves in leaves_of(metadata)
            ],
        )
