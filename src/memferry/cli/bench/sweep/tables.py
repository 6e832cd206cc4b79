"""The sweep of `read_parquet`, `Loader` and `prefetch`."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memferry as mf
from memferry.cli.bench.measure import Case, Row, require_equal
from memferry.cli.bench.sweep.arrays import holds, matrix_of
from memferry.cli.bench.sweep.libraries import Job, Library, Sweep

# Rows, columns and files.
SHAPES = {
    "tiny": (70, 3, 1),
    "small": (9000, 11, 1),
    "narrow": (7_000_000, 2, 1),
    "wide": (1300, 700, 1),
    "medium": (600_000, 23, 1),
    "90 files": (180_000, 7, 90),
}
BATCH_SIZES = (200, 7000)


def cases(sweep: Sweep, folder: Path) -> dict[str, Case]:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    found: dict[str, Case] = {
        f"Parquet, {name}": partial(reads, sweep, folder, name)
        for name, (rows, columns, _) in SHAPES.items()
        if rows * columns * 4 <= sweep.largest_bytes
    }
    return found | {"Loader": partial(epochs, sweep, folder), "prefetch": partial(prefetching, sweep)}


def _write(path: Path, rows: int, columns: int, files: int) -> Any:
    random = np.random.default_rng(columns)
    table = pa.table(
        {
            f"c{index}": random.random(rows, np.float32)
            if index % 2
            else random.integers(0, 7**3, rows, np.int32)
            for index in range(columns)
        }
    )
    if files == 1:
        pq.write_table(table, path)
    else:
        path.mkdir()
        for index in range(files):
            pq.write_table(
                table[index * rows // files : (index + 1) * rows // files], path / f"{index:03}.parquet"
            )
    return table


def _uploaded(library: Library, table: Any) -> dict[str, Any]:
    return {name: library.adopt(table[name].to_numpy()) for name in table.column_names}


def reads(sweep: Sweep, folder: Path, name: str) -> Iterator[Row]:
    path = folder / name
    _write(path, *SHAPES[name])
    choices: dict[str, dict[str, Any]] = {"": {}}
    if name in ("small", "medium", "90 files"):
        choices |= {", two columns": {"columns": ["c1", "c2"]}, ", filtered": {"filters": [("c0", "<", 100)]}}
    for label, options in choices.items():
        yield from _read(sweep, f"read_parquet, {name}{label}", path, options, pq.read_table(path, **options))


def _read(sweep: Sweep, case: str, path: Path, options: dict[str, Any], expected: Any) -> Iterator[Row]:
    def theirs(library: Library) -> Job | None:
        if library.framework == "jax":  # never the fastest
            return None
        return Job(lambda _: _uploaded(library, pq.read_table(path, **options)))

    return sweep.compare(
        case,
        lambda framework: (
            None if framework else Job(lambda _: mf.read_parquet(path, device=sweep.device, **options))
        ),
        theirs,
        lambda table: require_equal(table.to_arrow().equals(expected), True),
    )


def _last(batches: Iterable[Any]) -> Any:
    batch = None
    for batch in batches:  # noqa: B007
        pass
    return batch


def epochs(sweep: Sweep, folder: Path) -> Iterator[Row]:
    for rows, batch_size in zip((9000, 600_000), BATCH_SIZES, strict=True):
        if rows * 28 <= sweep.largest_bytes:
            yield from _epoch(sweep, folder / f"{rows}.parquet", rows, batch_size)


def _epoch(sweep: Sweep, path: Path, rows: int, batch_size: int) -> Iterator[Row]:
    table = _write(path, rows, 7, 1)

    def ours(framework: str | None) -> Job | None:
        if framework is None and sweep.device.kind != "vulkan":
            return None
        loader = mf.Loader(path, batch_size, device=sweep.device, framework=framework)
        return Job(lambda _: _last(loader))

    def theirs(library: Library) -> Job:
        batches: Callable[[], Any] = partial(pq.ParquetFile(path).iter_batches, batch_size)
        return Job(lambda _: _last(_uploaded(library, batch) for batch in batches()))

    last = table["c3"].to_numpy()[(rows - 1) // batch_size * batch_size :]
    case = f"An epoch of {rows:,} rows in batches of {batch_size:,}"
    return sweep.compare(case, ours, theirs, lambda batch: holds(last, batch["c3"]))


def prefetching(sweep: Sweep) -> Iterator[Row]:
    for nbytes in (39_000, 2_300_000):
        batches = [{"x": matrix_of(nbytes, seed), "y": matrix_of(500, seed)} for seed in range(30)]
        for name, source in (("a list", list), ("an iterator", iter)):
            case = f"prefetch of {name} of 30 batches of {nbytes:,} bytes, with no step"
            yield from _prefetch(sweep, case, batches, source)


def _prefetch(
    sweep: Sweep, case: str, batches: list[dict[str, Any]], source: Callable[[Any], Any]
) -> Iterator[Row]:
    return sweep.compare(
        case,
        lambda framework: Job(
            lambda _: _last(mf.prefetch(source(batches), sweep.device, framework=framework))
        ),
        lambda library: Job(
            lambda _: _last(
                {key: library.peer.upload(array) for key, array in batch.items()} for batch in batches
            )
        ),
        lambda batch: holds(batches[-1]["x"], batch["x"]),
    )
