"""The programs that `memferry bench sharing` runs."""

import faulthandler
import gc
import importlib
import itertools
import json
import os
import random
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.churn import Player, Script, dropping, scripts, seconds_per_step
from memferry.cli.bench.measure import Contender, gpu_cupy, gpu_torch, installed, race
from memferry.cli.bench.sharing.libraries import ROW_BYTES, Library, libraries
from memferry.cli.bench.sharing.training import training
from memferry.cli.bench.sharing.turns import report, take_turn
from memferry.sharing.jax import PREALLOCATE
from memferry.sizes import GiB

RELAY_SHARE = 0.56
ALLOCATION_TURNS, ALLOCATION_STEPS = 4, 4000
THREADS = 8
THREAD_ROWS = (1, 5, 300, 1024, 3000, 20_000)


def _use_rmm() -> None:
    importlib.import_module("rmm").reinitialize(pool_allocator=True, initial_pool_size=2 * GiB)
    hook = importlib.import_module("rmm.allocators.torch").rmm_torch_allocator
    sys.modules["torch"].cuda.memory.change_current_allocator(hook)


ARRANGEMENTS: dict[str, Callable[[], object]] = {
    "unshared": lambda: None,
    "frugal": lambda: os.environ.update({PREALLOCATE: "false"}),
    "default": lambda: mf.share(),
    "pool": lambda: mf.share(torch="pool"),
    "stack": lambda: mf.share(mf.Pool(mf.DriverPool()), torch="pool"),
    "rmm": _use_rmm,
}


def every_order(names: list[str]) -> list[str]:
    """Turns in which each order of the names occurs. Orders overlap, so five take 153 turns, not 600."""
    turns, left = list(names), list(itertools.permutations(names))[1:]
    while left:
        for kept in reversed(range(len(names))):
            if order := next(
                (each for each in left if list(each[:kept]) == turns[len(turns) - kept :]), None
            ):
                turns += order[kept:]
                left.remove(order)
                break
    return turns


def relay(with_jax: bool) -> dict[str, Any]:
    """Each library in turn fills 56% of the device and drops it."""
    found = libraries(with_jax)
    shape = (int(mf.device().total_bytes * RELAY_SHARE) // ROW_BYTES, ROW_BYTES)
    turns = ["nothing", *every_order(list(found))]
    take_turn()
    for step, (previous, name) in enumerate(itertools.pairwise(turns)):
        try:
            found[name].full(shape, 0)
        except Exception as error:
            if not isinstance(error, MemoryError) and not re.search("(?i)out.of.memory", str(error)):
                raise
            return {"libraries": list(found), "steps": step, "failure": f"{name} runs out after {previous}"}
    return {"libraries": list(found), "steps": len(turns) - 1, "failure": None}


@contextmanager
def _watching_free_bytes(device: mf.Device) -> Iterator[list[int]]:
    readings, done = [device.free_bytes], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(device.free_bytes)

    with ThreadPoolExecutor(1) as watcher:
        watcher.submit(watch)
        try:
            yield readings
        finally:
            done.set()
    readings.append(device.free_bytes)


def _preprocess(cupy: Any, rows: int) -> Any:
    raw = cupy.random.RandomState(0).rand(rows, 1024, dtype=np.float32)
    logs = cupy.log1p(raw * 255)
    return ((logs - logs.mean(0)) / logs.std(0)).reshape(-1, 8, 1024).mean(1)


def _fit(torch: Any, features: Any) -> list[Any]:
    torch.manual_seed(0)
    weights = [
        (torch.randn(shape, device="cuda") / 64).requires_grad_() for shape in ((1024, 8192), (8192, 1))
    ]
    optimizer = torch.optim.SGD(weights, lr=0.001)
    for _ in range(3):
        optimizer.zero_grad()
        ((features @ weights[0]).relu() @ weights[1] - features[:, :1]).square().mean().backward()
        optimizer.step()
    return [weight.detach() for weight in weights]


def pipeline() -> dict[str, Any]:
    """CuPy prepares features, PyTorch trains and JAX evaluates, each on arrays of 4% of the device."""
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # or its trials would count, and take seconds
    device = mf.device()
    cupy, torch, jax = gpu_cupy(device), gpu_torch(device), importlib.import_module("jax")
    torch.optim.SGD([torch.zeros(1)])  # the first one imports for seconds
    take_turn()
    with _watching_free_bytes(device) as readings:
        features = torch.from_dlpack(_preprocess(cupy, device.total_bytes // 25 // 4096 // 8 * 8))
        inputs, first, second = map(jax.dlpack.from_dlpack, [features, *_fit(torch, features)])
        score = float(((jax.nn.relu(inputs @ first) @ second - inputs[:, :1]) ** 2).mean())
    return {"peak_bytes": readings[0] - min(readings), "score": score}


def _arithmetic(values: Any) -> float:
    """Its temporaries are too large for memferry's pool to keep, so they come from the driver's."""
    return float(((values * 2 + 1) * values).max())


def _sums(cupy: Any) -> dict[str, Contender]:
    jax = installed("jax")
    modules = {"CuPy": cupy, "JAX": jax.numpy} if jax else {"CuPy": cupy}
    inputs = {name: module.ones(GiB // 4, np.float32) for name, module in modules.items()}
    for values in inputs.values():
        _arithmetic(values)  # compiles
    return {
        f"{name} arithmetic on 1 GiB": Contender(_arithmetic, partial(inputs.get, name)) for name in inputs
    }


def _under(cupy: Any, allocator: Any) -> Player:
    play = dropping(partial(cupy.empty, dtype=np.uint8))

    def play_under(script: Script) -> None:
        with cupy.cuda.using_allocator(allocator):
            play(script)

    return play_under


def _time(players: dict[str, Player], samples: dict[str, dict[str, list[float]]], call: str) -> None:
    for pattern, script in scripts(GiB).items():
        for name, seconds in seconds_per_step(players, script[:ALLOCATION_STEPS], rounds=1).items():
            samples.setdefault(f"{call}, {pattern}", {}).setdefault(name, []).append(seconds)


def allocation(arrangement: str) -> dict[str, Any]:
    """CuPy can change its allocator at any time, so its rivals all run in one process, which is fairer."""
    cupy, torch = gpu_cupy(mf.device()), gpu_torch(mf.device())
    tensors = {arrangement: dropping(partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda")))}
    arrays = {}
    if arrangement == "pool":
        allocators = {"pool": cupy.cuda.get_allocator(), "frugal": cupy.get_default_memory_pool().malloc}
        if rmm := installed("rmm"):
            rmm.reinitialize(pool_allocator=True, initial_pool_size=2 * GiB)
            allocators["rmm"] = importlib.import_module("rmm.allocators.cupy").rmm_cupy_allocator
        arrays = {name: _under(cupy, allocator) for name, allocator in allocators.items()}
    samples: dict[str, dict[str, list[float]]] = {}
    sums = {} if arrangement == "rmm" else _sums(cupy)
    for _ in range(ALLOCATION_TURNS):
        take_turn()
        _time(arrays, samples, "cupy.empty")
        _time({} if arrangement == "default" else tensors, samples, "torch.empty")
    times = {
        case: {name: statistics.median(each) for name, each in found.items()}
        for case, found in samples.items()
    }
    return times | {case: {arrangement: seconds} for case, seconds in race(sums, rounds=2).items()}


def _churn(found: list[Library], seed: int, deadline: float) -> tuple[int, int]:
    """Returns the arrays that it made, and those whose bytes another's spoilt."""
    dice, made, spoilt = random.Random(seed), 0, 0
    live: list[tuple[Library, Any, int]] = []
    with ExitStack() as streams:
        for library in found if seed % 2 else ():
            streams.enter_context(library.on_new_stream())
        while (is_early := time.monotonic() < deadline) or live:
            if is_early:
                library, value = dice.choice(found), 1 + seed + THREADS * (made % 31)
                live.append((library, library.full((dice.choice(THREAD_ROWS), ROW_BYTES), value), value))
                made += 1
            if len(live) > 8 or (live and not is_early):
                library, array, value = live.pop(dice.randrange(len(live)))
                spoilt += bool((library.read(array) != value).any())
                cycle = [array] if made % 4 == 0 else []  # left to the collector, in any thread
                cycle.append(cycle)
    return made, spoilt


def threads(seconds: float) -> dict[str, Any]:
    found = libraries(with_jax=True)
    for library, rows in itertools.product(found.values(), THREAD_ROWS):
        library.read(library.full((rows, ROW_BYTES), 1))  # compiles
    gc.freeze()
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(_churn, list(found.values()), seed, deadline) for seed in range(THREADS)]
        chores: list[Callable[[], object]] = [gc.collect, mf.memory_summary, mf.get_resource().stats, mf.trim]
        for chore in itertools.cycle(chores):
            if all(job.done() for job in jobs):
                break
            chore()
            time.sleep(0.01)
    made, spoilt = map(sum, zip(*(job.result() for job in jobs), strict=True))
    return {"libraries": list(found), "arrays": made, "spoilt": spoilt}


def main(request: str) -> None:
    name, arrangement, patience_s, options = json.loads(request)
    faulthandler.dump_traceback_later(patience_s, exit=True)  # a deadlock says where it is
    programs: dict[str, Callable[..., Any]] = {
        "relay": partial(relay, with_jax=arrangement != "default"),
        "pipeline": pipeline,
        "training": training,
        "allocation": partial(allocation, arrangement),
        "threads": threads,
    }
    ARRANGEMENTS[arrangement]()
    report(programs[name](**options))


if __name__ == "__main__":
    main(sys.argv[1])
