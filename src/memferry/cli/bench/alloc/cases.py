"""The cases of `memferry bench alloc`."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.alloc.numpy_arrays import numpy_arrays
from memferry.cli.bench.alloc.traces import replay_and_report
from memferry.cli.bench.alloc.waste import waste
from memferry.cli.bench.churn import LIVE_BLOCKS, Player, Script, dropping, scripts, seconds_per_step
from memferry.cli.bench.measure import (
    Case,
    Contender,
    Row,
    against_fastest,
    gpu_cupy,
    gpu_torch,
    installed,
    race,
    random_bytes,
    require_equal,
)
from memferry.cli.bench.peers import cuda_driver
from memferry.memory.recipes import POOL_TYPES
from memferry.sizes import GiB, KiB, MiB, format_size


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    found: dict[str, Case] = {
        "device blocks": partial(blocks, device, "device", largest_bytes),
        "pinned blocks": partial(blocks, device, "pinned", largest_bytes),
        "pinning": partial(pinning, device, largest_bytes),
        "traces": partial(replay_and_report, largest_bytes),
        "import": import_time,
        "adaptors": partial(adaptors, device, largest_bytes),
        "NumPy": partial(numpy_arrays, largest_bytes),
    }
    if torch := gpu_torch(device):
        found["waste"] = partial(waste, torch, device)
    return found


def _by_address(resource: Any) -> Player:
    """RMM's quickest interface. The blocks that are left go with the resource."""
    live: list[Any] = [None] * LIVE_BLOCKS
    allocate, deallocate = resource.allocate, resource.deallocate

    def play(script: Script) -> None:
        for slot, nbytes in script:
            if live[slot]:
                deallocate(*live[slot])
            live[slot] = (allocate(nbytes), nbytes)

    return play


def _peers(device: mf.Device, kind: str) -> dict[str, Player]:
    if device.kind != "cuda":
        return {"NumPy": dropping(partial(np.empty, dtype=np.uint8))}
    peers = {}
    if cupy := gpu_cupy(device):
        peers["CuPy"] = dropping(cupy.cuda.alloc if kind == "device" else cupy.cuda.alloc_pinned_memory)
    if torch := gpu_torch(device):
        place = {"device": torch.device("cuda")} if kind == "device" else {"pin_memory": True}
        peers["PyTorch"] = dropping(partial(torch.empty, dtype=torch.uint8, **place))
    if rmm := installed("rmm"):
        cuda_driver(device)
        source = rmm.mr.CudaMemoryResource() if kind == "device" else rmm.mr.PinnedHostMemoryResource()
        peers["RMM pool"] = _by_address(rmm.mr.PoolMemoryResource(source, 2 * GiB))
        if kind == "device":
            peers["RMM arena"] = _by_address(rmm.mr.ArenaMemoryResource(source, 4 * GiB))
            pool = rmm.mr.PoolMemoryResource(source, 2 * GiB)
            peers["RMM binning"] = _by_address(rmm.mr.BinningMemoryResource(pool, 8, 20))
    return peers


def _check_blocks(resource: mf.Resource, script: Script) -> None:
    """Blocks that overlapped would spoil each other's bytes."""
    contents = [random_bytes(nbytes, seed) for seed, (_, nbytes) in enumerate(script[:100])]
    buffers = [resource.allocate(content.nbytes) for content in contents]
    mf.copy(buffers, contents).wait()
    for buffer, content in zip(buffers, contents, strict=True):
        require_equal(mf.to_host(buffer), content)


def blocks(device: mf.Device, kind: str, largest_bytes: int) -> Iterator[Row]:
    resource, peers = mf.get_resource(device, kind), _peers(device, kind)
    on_gpu = device.kind == "cuda"
    crowd_size = min(1_000_000, largest_bytes // KiB)

    def with_address(nbytes: int) -> object:
        buffer = resource.allocate(nbytes)
        return buffer, buffer.ptr

    for pattern, script in scripts(largest_bytes).items():
        case = f"Allocate and free, {kind}, {pattern}"
        others = {
            f", {name}": POOL_TYPES[name](mf.DriverPool(device))
            for name in POOL_TYPES
            if name != "pool" and kind == "device"
        }
        players = {label: dropping(each.allocate) for label, each in {"": resource, **others}.items()}
        if kind == "pinned":
            players[", address read"] = dropping(with_address)
        times = seconds_per_step(players | peers, script)
        for label in players:
            yield from against_fastest(
                case + label, times[label], {name: times[name] for name in peers}, 2 if on_gpu else None
            )
        for other in others.values():
            _check_blocks(other, script)
        # Every other block is freed, which leaves as many gaps as there are live blocks.
        crowd = [resource.allocate(256) for _ in range(2 * crowd_size)][::2]
        crowded = seconds_per_step({"ours": dropping(resource.allocate)}, script)["ours"]
        _check_blocks(resource, script)
        yield Row(f"{case}, {len(crowd):,} live", "s", crowded, "with few live", times[""], 0.5)
        del crowd


def adaptors(device: mf.Device, largest_bytes: int) -> Iterator[Row]:
    pool = mf.Pool(mf.DriverPool(device))
    stacks = {"bare": pool, "Limit": mf.Limit(pool, "100%"), "Statistics": mf.Statistics(pool)}
    players = {name: dropping(stack.allocate) for name, stack in stacks.items()}
    times = seconds_per_step(players, scripts(largest_bytes)["same size"], rounds=15)
    for name in ("Limit", "Statistics"):
        yield Row(
            f"{name} adds to an allocation and its free",
            "s",
            max(times[name] - times["bare"], 1e-9),
            "limit",
            100e-9,
            1,
        )


def pinning(device: mf.Device, nbytes: int) -> Iterator[Row]:
    pool = mf.Pool(mf.PinnedMemory(device))
    with pool.allocate(nbytes + MiB):
        case = f"Reserved for {(nbytes + MiB) / MiB:,.0f} MiB of pinned memory"
        yield Row(
            case,
            "B",
            pool.stats().reserved_bytes,
            "asked for",
            nbytes + MiB,
            1 / 1.03 if nbytes == GiB else None,
        )
    if device.kind != "cuda":
        return
    driver = cuda_driver(device)
    held: list[Any] = []

    def release() -> None:
        while held:
            held.pop()()
        pool.trim()

    def theirs(_: None) -> None:
        status, address = driver.cuMemHostAlloc(nbytes, 0)
        if status:
            raise mf.DeviceError(f"cuMemHostAlloc failed: {status!r}")
        held.append(partial(driver.cuMemFreeHost, address))

    times = race(
        {
            "ours": Contender(lambda _: held.append(pool.allocate(nbytes).close), release),
            "theirs": Contender(theirs, release),
        }
    )
    release()
    yield Row(
        f"Pin {format_size(nbytes)} from cold", "s", times["ours"], "cuMemHostAlloc", times["theirs"], 2
    )


def import_time() -> Iterator[Row]:
    code = "import time, numpy; t = time.perf_counter(); import memferry; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    yield Row("import memferry, after NumPy", "s", statistics.median(times), "limit", 0.06, 1)
