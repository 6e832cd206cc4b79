"""The click log that `memferry bench loader` reads, and the check that an epoch holds its rows."""

import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import memferry as mf
from memferry.cli.bench.measure import require_equal
from memferry.cli.bench.tables import CLICK_ROW_BYTES, DENSE, SPARSE, click_log
from memferry.parquet.workers import in_parallel

COLUMNS: dict[str, Any] = {"label": "label", "dense": DENSE, "sparse": SPARSE}
GROUP_ROWS = 1 << 20  # pyarrow's default

_NAMES = ["label", *DENSE, *SPARSE]
_WEIGHTS = np.random.default_rng(0).integers(0, 2**63, len(_NAMES)) | 1


class ClickLog:
    """It is written on first use, a row group to a file, with pyarrow's defaults."""

    def __init__(self, torch: Any, device: mf.Device, nbytes: int) -> None:
        self.torch, self.device = torch, device
        self.rows = max(nbytes // CLICK_ROW_BYTES, 1)
        self._temporary = tempfile.TemporaryDirectory(prefix="memferry-")

    @property
    def folder(self) -> Path:
        return self.paths[0].parent

    @property
    def paths(self) -> list[Path]:
        return [path for path, _ in self._files]

    def target(self, ratio: float) -> float | None:
        return None if self.device.kind == "cpu" else ratio

    def loader(self, batch_size: int, source: Path | None = None, **options: Any) -> Any:
        options = {"columns": COLUMNS, "fill": 0, "shuffle": True, "device": self.device, **options}
        return mf.Loader(source or self.folder, batch_size, **options)

    def small_files(self, count: int) -> Path:
        folder = self._new_folder("small")
        pq.write_table(click_log(100), first := folder / "0.parquet")
        content = first.read_bytes()
        for index in range(1, count):
            (folder / f"{index}.parquet").write_bytes(content)
        return folder

    def check(self, batches: Iterable[dict[str, Any]]) -> None:
        """A sum over the rows that any order leaves alone, and that a lost, changed or torn row does not."""
        torch, total = self.torch, 0
        weights = torch.from_numpy(_WEIGHTS).to(self.device.name)
        for batch in batches:
            label, dense, sparse = (torch.from_dlpack(batch[name]) for name in COLUMNS)
            rows = (torch.cat([label[:, None], dense.view(torch.int32), sparse], 1) * weights).sum(1)
            total += (rows * rows).sum()
        require_equal(int(total), np.sum([checksum for _, checksum in self._files]))

    def _new_folder(self, name: str) -> Path:
        (folder := Path(self._temporary.name, name)).mkdir()
        return folder

    @cached_property
    def _files(self) -> list[tuple[Path, np.int64]]:
        table, folder = click_log(self.rows), self._new_folder("clicks")

        def write(start: int) -> tuple[Path, np.int64]:
            part = table.slice(start, GROUP_ROWS)
            pq.write_table(part, path := folder / f"{start:012}.parquet")
            rows = np.zeros(len(part), np.int64)
            for name, weight in zip(_NAMES, _WEIGHTS, strict=True):
                values = part[name].fill_null(0).to_numpy()
                rows += values.view(f"i{values.itemsize}") * weight
            return path, (rows * rows).sum()

        return in_parallel(write, range(0, self.rows, GROUP_ROWS), remote=False)
