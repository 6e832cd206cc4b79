"""The cases of `memferry bench parquet`."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import memferry as mf
from memferry.cli.bench import tables
from memferry.cli.bench.beside import launches_beside
from memferry.cli.bench.measure import Case, Contender, Row, gpu_torch, installed, race
from memferry.cli.bench.parquet.peers import Baseline
from memferry.parquet import nvcomp
from memferry.parquet.reader import SCRATCH_BYTES, read_parquet
from memferry.parquet.workers import in_parallel

SNAPPY, UNCOMPRESSED, ZSTD = "Click log, Snappy", "Click log, uncompressed", "Click log, ZSTD"
POLARS, DUCKDB = "Click log by Polars", "Click log by DuckDB"
WIDE, LISTS, FILES = "1,000 columns", "Lists of 768 floats", "1,000 small files"
STRINGS, TINY = "String-heavy table", "A 10 KB file"
TARGETS = {
    SNAPPY: 6,
    UNCOMPRESSED: 6,
    ZSTD: 1.8,
    POLARS: 1.8,
    DUCKDB: 2,
    WIDE: 2,
    LISTS: 2,
    FILES: 2,
    STRINGS: 1,
    TINY: 1,
}
BASELINE = "pyarrow on threads"
TRUSTED_TARGET, FOUR_CORE_TARGET = 6, 8


class Corpus:
    """The files, written together on first use to the folder for temporary files."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._folder = tempfile.TemporaryDirectory(prefix="memferry-")
        missing = {POLARS: not installed("polars"), DUCKDB: not installed("duckdb")}
        self.names = [name for name in TARGETS if not missing.get(name)]

    @cached_property
    def paths(self) -> dict[str, Path]:
        clicks, half = tables.click_log(max(self._nbytes // tables.CLICK_ROW_BYTES, 8000)), self._nbytes // 2
        write = partial(pq.write_table, data_page_version="1.0")
        writers: dict[str, Callable[[Path], object]] = {
            SNAPPY: partial(write, clicks),
            UNCOMPRESSED: partial(write, clicks, compression="none"),
            ZSTD: partial(write, clicks, compression="zstd"),
            POLARS: lambda path: installed("polars").from_arrow(clicks).write_parquet(path),
            DUCKDB: lambda path: installed("duckdb").connect().from_arrow(clicks).write_parquet(str(path)),
            WIDE: lambda path: pq.write_table(table := tables.wide(half), path, len(table) // 4 + 1),
            LISTS: lambda path: pq.write_table(table := tables.embeddings(half), path, len(table) // 32 + 1),
            FILES: partial(_write_parts, clicks[: len(clicks) // 8]),
            STRINGS: lambda path: pq.write_table(tables.strings(half), path),
            TINY: partial(
                pq.write_table, clicks.select(["label", "dense0", "dense1", "sparse9", "sparse25"])[:400]
            ),
        }
        paths = {name: Path(self._folder.name, str(index)) for index, name in enumerate(self.names)}
        with ThreadPoolExecutor(len(self.names)) as threads:
            list(threads.map(lambda name: writers[name](paths[name]), self.names))
        return paths


def _write_parts(table: Any, folder: Path) -> None:
    folder.mkdir()
    rows = len(table) // 1000
    for index in range(1000):
        pq.write_table(table.slice(index * rows, rows), folder / f"{index:03}.parquet")


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    corpus = Corpus(largest_bytes)
    found: dict[str, Case] = {name: partial(compare, corpus, name, device) for name in corpus.names}
    if len(os.sched_getaffinity(0)) > 4:
        found["on 4 cores"] = partial(on_four_cores, corpus, device)
    if torch := gpu_torch(device):
        found["launches beside reads"] = partial(launches, torch, corpus, device)
    if device.kind == "cuda":
        found["device memory"] = partial(memory_beyond_result, corpus, device)
    return found


def _reading(path: Path, device: mf.Device, trusted: bool, expected: Any) -> Contender:
    def check(table: Any) -> None:
        actual = table.to_arrow()
        if actual.schema != expected.schema or not all(
            in_parallel(lambda name: actual[name].equals(expected[name]), actual.column_names, remote=False)
        ):
            raise mf.Error("the table differs from pyarrow's")

    return Contender(partial(read_parquet, device=device, trusted=trusted), lambda: path, check)


def compare(
    corpus: Corpus, name: str, device: mf.Device, note: str = "", target: float | None = None
) -> Iterator[Row]:
    path = corpus.paths[name]
    expected = pq.read_table(path)
    ours = {note: _reading(path, device, False, expected)}
    if name in (ZSTD, POLARS) and nvcomp.is_available(device):
        ours[", trusted"] = _reading(path, device, True, expected)
    times = race({**ours, BASELINE: Baseline(path, device).contender()})
    for label in ours:
        wanted = TRUSTED_TARGET if label == ", trusted" else target or TARGETS[name]
        yield Row(
            name + label,
            "s",
            times[label],
            BASELINE,
            times[BASELINE],
            wanted if device.kind == "cuda" else None,
        )


def _hold_to(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    mf.configure()


def on_four_cores(corpus: Corpus, device: mf.Device) -> Iterator[Row]:
    allowed = os.sched_getaffinity(0)
    corpus.paths  # noqa: B018 - written with all cores
    _hold_to(set(sorted(allowed)[:4]))
    try:
        for name in (SNAPPY, UNCOMPRESSED):
            yield from compare(corpus, name, device, ", 4 cores", FOUR_CORE_TARGET)
    finally:
        _hold_to(allowed)


def launches(torch: Any, corpus: Corpus, device: mf.Device) -> Iterator[Row]:
    reading = threading.Event()

    def read() -> object:
        reading.set()
        table = read_parquet(corpus.paths[SNAPPY], device=device)
        reading.clear()
        return table

    read()
    yield from launches_beside(torch, read, "Launches during reads", 0.5, reading.is_set)[0]
    for row in launches_beside(torch, read, "Launches beside reads and their dropping", 0.5)[0]:
        yield replace(row, target=None)


def memory_beyond_result(corpus: Corpus, device: mf.Device) -> Iterator[Row]:
    for name, trusted in ((SNAPPY, False), (ZSTD, True)):
        with mf.using(mf.Statistics(mf.get_resource(device))) as counted:
            table = read_parquet(corpus.paths[name], device=device, trusted=trusted)
        case = f"Device memory beyond the result: {name}{', trusted' * trusted}"
        yield Row(case, "B", counted.stats().peak_bytes - table.nbytes, "limit", SCRATCH_BYTES, 1)
