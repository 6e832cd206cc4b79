"""The cases of `memferry bench files`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.disk import Disk, evict, flush
from memferry.cli.bench.files import peers as file_peers
from memferry.cli.bench.files.peers import TUNED
from memferry.cli.bench.measure import (
    Case,
    Contender,
    Row,
    against_fastest,
    gpu_cupy,
    installed,
    race,
    random_bytes,
    require_equal,
    torch_on,
)
from memferry.cli.bench.peers import default_stream_waiter, find_peers, link
from memferry.sizes import GiB, KiB, MiB, format_size

LARGE_TENSORS = 300
SMALL_TENSORS = 20_000
SMALL_TENSOR_BYTES = 16 * KiB
ROW_BYTES = 256
SWEEP_BYTES = (4 * KiB, MiB, 51 * MiB)
FRAMEWORKS = {"PyTorch": "torch", "CuPy": "cupy", "JAX": "jax"}

# A fresh process, which has pinned no staging memory yet.
MEMORY_PROBE = """
import sys, memferry as mf
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) << 10
mf.zeros(1, "uint8", sys.argv[2]).device.synchronize()
before = peak()
loaded = mf.load(sys.argv[1], sys.argv[2])
print(peak() - before - (loaded.nbytes if loaded.device.kind == "cpu" else 0))
"""


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    bench = Files(device, largest_bytes)
    small_count = min(SMALL_TENSORS, max(largest_bytes // SMALL_TENSOR_BYTES, 1))
    small_bytes = min(small_count * SMALL_TENSOR_BYTES, largest_bytes)
    found: dict[str, Callable[[Path], Iterator[Row]]] = {
        "cached raw file and .npy": bench.cached_files,
        "small .npy files": bench.small_files,
        "large tensors": partial(bench.cached_tensors, LARGE_TENSORS, largest_bytes // 2),
        "small tensors": partial(bench.cached_tensors, small_count, small_bytes),
        "cold file": bench.cold_file,
        "save": bench.save,
    }
    return {name: partial(_in_a_folder, case) for name, case in found.items()}


def _in_a_folder(case: Callable[[Path], Iterator[Row]]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="memferry-bench-") as folder:
        yield from case(Path(folder))


def _timing(
    call: Callable[[], Any], prepare: Callable[[], Any], check: Callable[[Any], None] = lambda result: None
) -> Contender:
    return Contender(lambda _: call(), prepare, check)


def _race_the_fastest(
    ours: dict[str, Contender], peers: dict[str, Contender], rounds: int = 0
) -> dict[str, float]:
    """One round finds the fastest of the slow peers, which then takes turns with memferry."""
    times = race(peers, 1)
    fastest = min(times, key=times.__getitem__)
    return times | race({**ours, fastest: peers[fastest]}, rounds)


def _check_arrays(result: Any, expected: dict[str, Any]) -> None:
    require_equal(sorted(result), sorted(expected))
    for name, array in mf.to_host(result, framework="numpy").items():
        _check_bytes(array, expected[name])


def _check_bytes(result: Any, expected: Any) -> None:
    actual = result if isinstance(result, np.ndarray) else mf.to_host(result, framework="numpy")
    word = np.uint8 if expected.nbytes % 4 else np.uint32
    require_equal(actual.view(word), expected.view(word))


class Files:
    def __init__(self, device: mf.Device, largest_bytes: int) -> None:
        self.device, self.largest_bytes = device, largest_bytes
        self.wait = default_stream_waiter(device)

    @cached_property
    def data(self) -> Any:
        """Random bytes. Changing one block over and over is quicker than drawing them all."""
        block_bytes = min(64 * MiB, -(-self.largest_bytes // 8) * 8)
        count = -(-max(self.largest_bytes, LARGE_TENSORS * ROW_BYTES) // block_bytes)
        masks = random_bytes(8 * count, seed=1).view(np.uint64)
        return (masks[:, None] ^ random_bytes(block_bytes).view(np.uint64)).view(np.uint8).reshape(-1)

    def tensors(self, count: int, nbytes: int) -> dict[str, Any]:
        """Matrices of about `nbytes` in all. Their sizes differ, as those of a model do."""
        rows = max(nbytes // count // ROW_BYTES, 1)
        heights = [rows + (index % 5 - 2) * (rows // 8) for index in range(count)]
        matrix = self.data[: sum(heights) * ROW_BYTES].view(np.float32).reshape(-1, ROW_BYTES // 4)
        parts = np.split(matrix, np.cumsum(heights)[:-1])
        return {f"model.layers.{index}.weight": part for index, part in enumerate(parts)}

    def target(self, value: float) -> float | None:
        return value if self.device.kind != "cpu" and self.largest_bytes == 4 * GiB else None

    def loading(self, load: Callable[[], Any], check: Callable[[Any], None]) -> Contender:
        """It is timed until the bytes are on the device."""

        def call(_: object) -> Any:
            result = load()
            self.wait()
            return result

        return Contender(call, lambda: None, check)

    def cached_files(self, folder: Path) -> Iterator[Row]:
        data, raw, npy = self.data[: self.largest_bytes], folder / "data.bin", folder / "data.npy"
        mf.write(raw, data)
        mf.save(npy, data)
        check, size = partial(_check_bytes, expected=data), format_size(data.nbytes)
        sample = data[:GiB]
        target = mf.zeros(data.nbytes, np.uint8, self.device)
        ours = {
            "raw file": self.loading(partial(mf.read, raw, self.device), check),
            ".npy": self.loading(partial(mf.load, npy, self.device), check),
            # KvikIO is given its array too.
            "raw file, out=": self.loading(partial(mf.read, raw, out=target), check),
        }
        times = race({**ours, "link": link(self.device, sample, True)})
        peers: dict[str, float] = {}
        for name, settings in file_peers.kvikio_settings(self.device).items():
            out = gpu_cupy(self.device).zeros(data.nbytes, np.uint8)
            with installed("kvikio.defaults").set(settings):
                peers |= race({name: self.loading(partial(file_peers.kvikio_read, raw, out), check)}, 2)
        for kind in ours:
            case, time = f"Cached {size} {kind}", times[kind]
            yield Row(case, "s", time, "link", times["link"] * data.nbytes / sample.nbytes, self.target(0.7))
            if peers:
                yield Row(case, "s", time, "KvikIO", peers["KvikIO"], self.target(5))
            yield from against_fastest(case, time, peers, self.target(1.3))
        probe = [sys.executable, "-c", MEMORY_PROBE, str(npy), self.device.name]
        grown_bytes = max(int(subprocess.run(probe, check=True, stdout=subprocess.PIPE).stdout), 1)
        yield Row(f"Host memory to load {size}", "B", grown_bytes, "limit", 256 * MiB, 1)

    def small_files(self, folder: Path) -> Iterator[Row]:
        for nbytes in (nbytes for nbytes in SWEEP_BYTES if nbytes <= self.largest_bytes):
            data, path = self.data[:nbytes], folder / f"{nbytes}.npy"
            mf.save(path, data)
            check = partial(_check_bytes, expected=data)
            peers = {
                f"np.load, {name}": self.loading(
                    partial(_load_plainly, path, peer.upload, peer.settle), check
                )
                for name, peer in find_peers(self.device).items()
            }
            times = race({"": self.loading(partial(mf.load, path, self.device), check), **peers})
            yield from against_fastest(f"Cached {format_size(nbytes)} .npy", times.pop(""), times, None)

    def cached_tensors(self, count: int, nbytes: int, folder: Path) -> Iterator[Row]:
        tensors, path = self.tensors(count, nbytes), folder / "model.safetensors"
        mf.save(path, tensors)
        check = partial(_check_arrays, expected=tensors)
        peers = {
            name: self.loading(partial(load, path), check)
            for name, load in file_peers.safetensors_loaders(self.device).items()
        }
        if not peers:
            return
        frameworks = {"": None} | {
            f", {name}": FRAMEWORKS[name] for name in find_peers(self.device) if name in FRAMEWORKS
        }
        frameworks[", PyTorch"] = "torch"
        if count > LARGE_TENSORS:
            frameworks.pop(", JAX", None)  # JAX itself spends 60 us on each array
        ours = {
            label: self.loading(partial(mf.load, path, self.device, framework=framework), check)
            for label, framework in frameworks.items()
        }
        times = _race_the_fastest(ours, peers)
        case = f"Cached {count:,} x {format_size(nbytes // count)}"
        untuned = {name: times[name] for name in peers if TUNED not in name}
        for label in ours:
            yield from against_fastest(
                case + label, times[label], {name: times[name] for name in peers}, self.target(5)
            )
        if TUNED in min(peers, key=times.__getitem__):
            yield from against_fastest(f"{case}, PyTorch", times[", PyTorch"], untuned, self.target(5))

    def cold_file(self, folder: Path) -> Iterator[Row]:
        data, path, disk = self.data[: self.largest_bytes // 2], folder / "data.bin", Disk(folder)
        mf.write(path, data)
        cool, check = partial(evict, path), partial(_check_bytes, expected=data)
        disks = {
            f"parallel read, {mode}": _timing(partial(disk.read, path, flags), cool)
            for mode, flags in disk.modes.items()
        }
        times = _race_the_fastest({"": _timing(partial(mf.read, path, self.device), cool, check)}, disks)
        case = f"Cold {format_size(data.nbytes)} file"
        yield from against_fastest(case, times.pop(""), times, self.target(0.9))

    def save(self, folder: Path) -> Iterator[Row]:
        tensors = self.tensors(LARGE_TENSORS, self.largest_bytes // 4)
        path, disk, torch = folder / "model.safetensors", Disk(folder), torch_on(self.device)
        on_device = mf.to_device(tensors, self.device, framework="torch" if torch else None)
        nbytes, remove = sum(array.nbytes for array in tensors.values()), partial(_remove, path)

        def check(_: object) -> None:
            _check_arrays(mf.load(path, self.device), tensors)

        disks = {
            f"parallel write, {mode}": _timing(partial(disk.write, path, flags, nbytes), remove)
            for mode, flags in disk.modes.items()
        }
        # A disk's rate wanders by a tenth from one write to the next.
        times = _race_the_fastest({"": _timing(partial(mf.save, path, on_device), remove, check)}, disks, 7)
        case, time = f"Save {format_size(nbytes)}", times.pop("")
        yield from against_fastest(case, time, times, self.target(0.9))
        if torch and installed("safetensors"):
            times = race({"": _timing(partial(file_peers.save_file, on_device, path), remove)}, 1)
            yield Row(case, "s", time, "save_file, flushed", times[""], self.target(1))

        mf.save(path, on_device)  # the last writer may have been the bare disk
        settle = partial(mf.inspect, path)  # which waits for the save before
        snapshot = _timing(partial(mf.save, path, on_device, wait=False), settle, check)
        times = race({"": snapshot, "to_host": _timing(partial(mf.to_host, on_device), settle)})
        yield Row(f"{case}, wait=False", "s", times[""], "to_host", times["to_host"], self.target(1 / 1.3))


def _load_plainly(path: Path, upload: Callable[[Any], Any], settle: Callable[[Any], object]) -> Any:
    result = upload(np.load(path))
    settle(result)
    return result


def _remove(path: Path) -> None:
    """The flush makes the file system free the blocks now, and not within the next timing."""
    path.unlink(missing_ok=True)
    flush(path.parent)
