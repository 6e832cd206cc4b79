"""The cases of `memferry bench transfers` on a Vulkan device: beside wgpu, and CUDA on the same card."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import memferry as mf
from memferry.backends.device import backend_of
from memferry.backends.discovery import cuda_survey
from memferry.cli.bench.measure import Case, Contender, Row, race, random_bytes, require_equal
from memferry.cli.bench.peers import default_stream_waiter, link, wgpu_peers
from memferry.cli.bench.transfers.cases import MEDIUM_BYTES, Transfers
from memferry.sizes import KiB, MiB, format_size

SMALL_BYTES, LARGE_BYTES = 4 * KiB, 512 * MiB
CROWD = 100_000
MOST_ALLOCATIONS = 64
BULK_TARGETS = {"Upload": 3, "Read back": 10}  # against wgpu
CUDA_TARGET = 1 / 1.25


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    bench = VulkanTransfers(device)
    found: dict[str, Case] = {}
    # wgpu copies whole words.
    for nbytes in sorted(
        {min(size, largest_bytes // 4 * 4) for size in (SMALL_BYTES, MEDIUM_BYTES, LARGE_BYTES)}
    ):
        found[f"upload {format_size(nbytes)}"] = partial(bench.compare, "Upload", nbytes)
        found[f"read back {format_size(nbytes)}"] = partial(bench.compare, "Read back", nbytes)
    found["small buffers"] = partial(bench.small_buffers, min(CROWD, max(largest_bytes // SMALL_BYTES, 1)))
    found["staging memory"] = bench.staging_memory
    return found


def cuda_twin(device: mf.Device) -> mf.Device | None:
    """A CUDA device of the same model."""
    return next((each for each in cuda_survey()[0] if each.model == device.model), None)


class VulkanTransfers(Transfers):
    def __init__(self, device: mf.Device) -> None:
        super().__init__(device)
        self.peers, self.twin = wgpu_peers(device), cuda_twin(device)

    def on_gpu(self, target: float | None) -> float | None:
        return None if backend_of(self.device).context.adapter.kind == "software" else target

    def _on_cuda(self, verb: str, data: Any, twin: mf.Device) -> Contender:
        if verb == "Read back":
            on_device = mf.to_device(data, twin)
            return Contender(mf.to_host, lambda: on_device, partial(require_equal, expected=data))
        wait = default_stream_waiter(twin)
        return Contender(
            lambda source: (mf.to_device(source, twin), wait()),
            lambda: data,
            lambda result: require_equal(mf.to_host(result[0]), data),
        )

    def compare(self, verb: str, nbytes: int) -> Iterator[Row]:
        data, case = random_bytes(nbytes), f"{verb} {format_size(nbytes)}"
        contenders = self.uploads(data) if verb == "Upload" else self.downloads(data)
        if self.twin is not None:
            contenders["CUDA"] = self._on_cuda(verb, data, self.twin)
        contenders["link"] = link(self.device, data, verb == "Upload")
        times = race(contenders)
        is_bulk = nbytes in (MEDIUM_BYTES, LARGE_BYTES)
        yield from self.against_plain(case, times, BULK_TARGETS[verb] if is_bulk else 1)
        if self.twin is not None:
            yield Row(
                case, "s", times[""], "memferry on CUDA", times["CUDA"], CUDA_TARGET if is_bulk else None
            )
        yield Row(case, "s", times[""], "link", times["link"])

    def small_buffers(self, count: int) -> Iterator[Row]:
        case = f"{count:,} live buffers of {format_size(SMALL_BYTES)}"
        places = {"": self.device} | ({} if self.twin is None else {"CUDA": self.twin})
        mf.trim()
        crowds = {
            name: [mf.get_resource(place).allocate(SMALL_BYTES) for _ in range(count)]
            for name, place in places.items()
        }
        allocations = backend_of(self.device).allocations.count
        yield Row(f"{case}: Vulkan allocations", "", allocations, "limit", MOST_ALLOCATIONS, 1)
        players = {name: _replacing(crowds[name], place) for name, place in places.items()}
        times = race(
            {name: Contender(play, lambda: None, repeats=count) for name, play in players.items()}, rounds=7
        )
        if self.twin is not None:
            yield Row(f"{case}: free and allocate", "s", times[""], "memferry on CUDA", times["CUDA"], 1)


def _replacing(crowd: list[Any], device: mf.Device) -> Callable[[None], None]:
    allocate = mf.get_resource(device).allocate

    def play(_: None) -> None:
        for index in range(len(crowd)):
            crowd[index] = None
            crowd[index] = allocate(SMALL_BYTES)

    return play
