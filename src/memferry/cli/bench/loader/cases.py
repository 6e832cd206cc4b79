"""The cases of `memferry bench loader`."""

import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import memferry as mf
from memferry.cli.bench.loader import steps
from memferry.cli.bench.loader.peers import TunedLoader, plain_batches, stacked
from memferry.cli.bench.loader.table import COLUMNS, ClickLog
from memferry.cli.bench.measure import Case, Contender, Row, gpu_cupy, jax_on, race, require_torch
from memferry.cli.bench.tables import SPARSE
from memferry.sizes import KiB

LARGE_BATCH, SMALL_BATCH = 65_536, 1024
FILE_COUNT = 10_000

_FIRST_BATCH = """
import sys, time, torch, memferry as mf
torch.zeros(1, device=sys.argv[2]).tolist()
started = time.perf_counter()
for batch in mf.Loader(sys.argv[1], {}, columns={}, fill=0, shuffle=True, device=sys.argv[2]):
    print(time.perf_counter() - started)
    break
"""


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    torch = require_torch(device)
    log = ClickLog(torch, device, largest_bytes)
    return {
        "epoch": partial(epochs, log),
        "small batches": partial(small_batches, log),
        "DLRM": partial(steps.dlrm, log, LARGE_BATCH),
        "prefetch": partial(steps.images, torch, device, largest_bytes),
        "start-up": partial(start_up, log, min(FILE_COUNT, max(largest_bytes // (64 * KiB), 1))),
    }


def _drain(device: mf.Device, batches: Iterable[Any]) -> None:
    for _ in batches:
        pass
    device.synchronize()


def _passes(log: ClickLog, ways: dict[str, Any], rounds: int = 0) -> dict[str, float]:
    """Seconds for a whole pass of each, after one in which its rows are checked."""
    for batches in ways.values():
        log.check(batches())
    return race(
        {name: Contender(partial(_drain, log.device), batches) for name, batches in ways.items()}, rounds
    )


def _frameworks(log: ClickLog, batch_size: int) -> dict[str, Any]:
    loaders = {"": log.loader(batch_size)}
    if gpu_cupy(log.device):
        loaders[", CuPy"] = log.loader(batch_size, framework="cupy")
    if log.device.kind == "cpu":
        loaders[", NumPy"] = log.loader(batch_size, framework="numpy")
    if jax_on(log.device):
        narrow = COLUMNS | {"sparse": mf.Feature(SPARSE, dtype="int32")}
        loaders[", JAX"] = log.loader(batch_size, columns=narrow, framework="jax")
    return {label: partial(iter, loader) for label, loader in loaders.items()}


def epochs(log: ClickLog) -> Iterator[Row]:
    ours, tuned = _frameworks(log, LARGE_BATCH), TunedLoader(log, LARGE_BATCH)
    peers = {"iter_batches": partial(plain_batches, log, LARGE_BATCH), "tuned pyarrow": partial(iter, tuned)}
    rates = {name: log.rows / seconds for name, seconds in _passes(log, ours | peers).items()}
    case = f"Rows of a shuffled epoch, batches of {LARGE_BATCH:,}"
    yield Row(case, "/s", rates[""], "iter_batches", rates["iter_batches"], log.target(20))
    for label in ours:
        yield Row(case + label, "/s", rates[label], "tuned pyarrow", rates["tuned pyarrow"], log.target(4))


def small_batches(log: ClickLog) -> Iterator[Row]:
    """The whole pass is timed, so the loop's waits count too."""
    count, case = -(-log.rows // SMALL_BATCH), f"A batch of {SMALL_BATCH:,} in the training thread"
    for label, seconds in _passes(log, _frameworks(log, SMALL_BATCH), 2).items():
        yield Row(case + label, "s", seconds / count, "limit", 30e-6, log.target(1))
    apart = log.loader(SMALL_BATCH, columns=None)
    log.check(stacked(log.torch, batch) for batch in log.loader(LARGE_BATCH, columns=None))
    seconds = race({"": Contender(partial(_drain, log.device), lambda: apart)}, 1)[""]
    yield Row(f"{case}, 40 separate tensors", "s", seconds / count, "limit", 30e-6)


def start_up(log: ClickLog, file_count: int) -> Iterator[Row]:
    def first_batch(source: Path) -> float:
        started = time.perf_counter()
        batches = iter(log.loader(LARGE_BATCH, source))
        next(batches)
        return time.perf_counter() - started

    first_batch(log.folder)  # which compiles the kernels if need be
    yield Row("First batch", "s", first_batch(log.folder), "limit", 0.5, log.target(1))
    command = [
        sys.executable,
        "-c",
        _FIRST_BATCH.format(LARGE_BATCH, COLUMNS),
        str(log.folder),
        log.device.name,
    ]
    fresh_s = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    yield Row("First batch of a new process", "s", fresh_s, "limit", 0.5, log.target(1))
    many = log.small_files(file_count)
    planning_s = race({"": Contender(partial(log.loader, LARGE_BATCH), lambda: many)}, rounds=1)[""]
    yield Row(f"Planning {file_count:,} files", "s", planning_s, "limit", 3, log.target(1))
