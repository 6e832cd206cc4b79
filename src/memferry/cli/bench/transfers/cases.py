"""The cases of `memferry bench transfers` in which nothing else runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import (
    Case,
    Contender,
    Row,
    against_fastest,
    gpu_cupy,
    gpu_torch,
    race,
    random_bytes,
    require_equal,
)
from memferry.cli.bench.peers import Peer, default_stream_waiter, find_peers, link
from memferry.cli.bench.transfers import neighbours
from memferry.sizes import GiB, KiB, MiB, format_size
from memferry.transfer.staging import staging_for

MEDIUM_BYTES = 51 * MiB
SWEEP_BYTES = (KiB, 4 * KiB, 20 * KiB, 64 * KiB, 200 * KiB, 600 * KiB, MiB, 3 * MiB, 5 * MiB, 16 * MiB)
FRAMEWORKS = {"PyTorch": "torch", "CuPy": "cupy"}


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    bench = Transfers(device)
    found: dict[str, Case] = {}
    for nbytes in sorted({min(MEDIUM_BYTES, largest_bytes), largest_bytes}):
        found[f"upload {format_size(nbytes)}"] = partial(bench.bulk_upload, nbytes)
        found[f"download {format_size(nbytes)}"] = partial(bench.bulk_download, nbytes)
    found["every size"] = partial(bench.sweep, [nbytes for nbytes in SWEEP_BYTES if nbytes <= largest_bytes])
    found["many arrays"] = bench.many_arrays
    found |= neighbours.cases(device, largest_bytes)
    found["staging memory"] = bench.staging_memory
    return found


class Transfers:
    def __init__(self, device: mf.Device) -> None:
        self.device = device
        self.peers = find_peers(device)
        self.wait = default_stream_waiter(device)
        # memferry is timed with its own arrays, and with those of each library that is installed.
        self.interfaces = {"": None} | {
            f", {name}": FRAMEWORKS[name] for name in self.peers if name in FRAMEWORKS
        }

    def uploads(self, data: Any) -> dict[str, Contender]:
        """Each is timed until the bytes are on the device. `data` is an array or a list of them."""
        device, wait = self.device, self.wait

        def ours(framework: str | None) -> Contender:
            def call(source: Any) -> Any:
                result = mf.to_device(source, device, framework=framework)
                wait()
                return result

            return Contender(
                call, lambda: data, lambda result: require_equal(mf.to_host(result, framework="numpy"), data)
            )

        def theirs(peer: Peer) -> Contender:
            upload, settle = _for_each(peer.upload, data), peer.settle

            def call(source: Any) -> Any:
                result = upload(source)
                settle(result)
                return result

            return Contender(
                call, lambda: data, lambda result: require_equal(_for_each(peer.download, data)(result), data)
            )

        return {label: ours(framework) for label, framework in self.interfaces.items()} | {
            name: theirs(peer) for name, peer in self.peers.items()
        }

    def downloads(self, data: Any) -> dict[str, Contender]:
        check = partial(require_equal, expected=data)

        def ours(framework: str | None) -> Contender:
            on_device = mf.to_device(data, self.device, framework=framework)
            return Contender(mf.to_host, lambda: on_device, check)

        def theirs(peer: Peer) -> Contender:
            def upload() -> Any:
                on_device = _for_each(peer.upload, data)(data)
                peer.settle(on_device)
                return on_device

            kept = upload()
            return Contender(
                _for_each(peer.download, data), upload if peer.remembers else lambda: kept, check
            )

        return {label: ours(framework) for label, framework in self.interfaces.items()} | {
            name: theirs(peer) for name, peer in self.peers.items()
        }

    def against_plain(self, case: str, times: dict[str, float], target: float | None) -> Iterator[Row]:
        plain = {name: times[name] for name in self.peers}
        for label in self.interfaces:
            yield from against_fastest(case + label, times[label], plain, self.on_gpu(target))

    def on_gpu(self, target: float | None) -> float | None:
        return None if self.device.kind == "cpu" else target

    def bulk_upload(self, nbytes: int) -> Iterator[Row]:
        data, case = random_bytes(nbytes), f"Upload {format_size(nbytes)}"
        contenders = {"link": link(self.device, data, True), **self.uploads(data)}
        if torch := gpu_torch(self.device):
            contenders["pin"] = Contender(
                lambda tensor: tensor.pin_memory().cuda(),
                partial(torch.from_numpy, data),
                contenders["PyTorch"].check,
            )
        times = race(contenders)
        large = self.device.kind != "cpu" and nbytes == GiB
        yield Row(case, "s", times[""], "link", times["link"], 0.8 if large else None)
        yield from self.against_plain(case, times, {GiB: 4, MEDIUM_BYTES: 3.5}.get(nbytes, 1))
        if torch:
            yield Row(case, "s", times[""], ".pin_memory().cuda()", times["pin"], 1.8 if large else None)

    def bulk_download(self, nbytes: int) -> Iterator[Row]:
        data, case = random_bytes(nbytes), f"Download {format_size(nbytes)}"
        contenders = {"link": link(self.device, data, False), **self.downloads(data)}
        prepare, check = contenders[""].prepare, contenders[""].check
        outs = [np.ones_like(data), np.ones_like(data)]

        def cold() -> Any:
            mf.get_resource(kind="host").trim()
            return prepare()

        contenders["pinned"] = Contender(partial(mf.to_host, pinned=True), prepare, check)
        contenders["out"] = Contender(partial(mf.to_host, out=outs[0]), prepare, check)
        if gpu_cupy(self.device):
            contenders["get"] = Contender(
                lambda array: array.get(out=outs[1]), contenders["CuPy"].prepare, check
            )
        times = race(contenders) | race({"cold": Contender(mf.to_host, cold, check)})

        def target(value: float) -> float | None:
            return self.on_gpu(value) if nbytes in (MEDIUM_BYTES, GiB) else None

        yield Row(case, "s", times[""], "link", times["link"], target(0.6))
        yield from self.against_plain(case, times, target(8))
        yield from against_fastest(
            f"{case}, cold pool", times["cold"], {name: times[name] for name in self.peers}, target(4)
        )
        yield Row(f"{case}, pinned=True", "s", times["pinned"], "link", times["link"], target(0.95))
        if "get" in times:
            yield Row(f"{case}, out=", "s", times["out"], "CuPy get(out=)", times["get"], target(3))

    def sweep(self, sizes: list[int]) -> Iterator[Row]:
        for verb, contenders in (("Upload", self.uploads), ("Download", self.downloads)):
            for nbytes in sizes:
                yield from self.against_plain(
                    f"{verb} {format_size(nbytes)}", race(contenders(random_bytes(nbytes))), 1
                )

    def many_arrays(self) -> Iterator[Row]:
        data = [random_bytes(16 * KiB, seed) for seed in range(1000)]
        for verb, contenders in (("Upload", self.uploads), ("Download", self.downloads)):
            yield from self.against_plain(f"{verb} 1,000 x 16 KiB", race(contenders(data)), 5)

    def staging_memory(self) -> Iterator[Row]:
        mf.to_host(mf.to_device(random_bytes(MiB), self.device))
        peak_bytes = staging_for(self.device).peak_bytes()
        yield Row("Staging memory, peak of this run", "B", peak_bytes, "limit", 256 * MiB, 1)


def _for_each(function: Callable[[Any], Any], like: Any) -> Callable[[Any], Any]:
    return (lambda arrays: [function(array) for array in arrays]) if isinstance(like, list) else function
