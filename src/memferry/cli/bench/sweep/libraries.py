"""How users of each library do these jobs, and the race between that and memferry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import Contender, Row, against_fastest, installed, race, torch_name
from memferry.cli.bench.peers import Peer, default_stream_waiter, find_peers, wgpu_peers

ROUND_S = 0.008


@dataclass(frozen=True)
class Library:
    framework: str | None  # memferry's name for it, if it can give its arrays
    peer: Peer
    adopt: Callable[[Any], Any]  # uploads a new, dense NumPy array, which on the CPU takes no copy
    module: Any = None  # has `empty` and `zeros`, which take `placement`
    placement: tuple[tuple[str, Any], ...] = ()


def libraries(device: mf.Device) -> dict[str, Library]:
    if device.kind == "vulkan":
        return {name: _packing(peer) for name, peer in wgpu_peers(device).items()}
    torch, jax = installed("torch"), installed("jax")
    peers = find_peers(device)
    adopters = {name: peer.upload for name, peer in peers.items()}
    if device.kind == "cpu":
        adopters["NumPy"] = np.asarray
        if torch:
            peers["PyTorch"] = Peer(lambda array: torch.from_numpy(array).clone(), torch.clone)
            adopters["PyTorch"] = torch.from_numpy
        if jax:
            adopters["JAX"] = partial(jax.device_put, device=jax.devices("cpu")[0])
            peers["JAX"] = Peer(lambda array: adopters["JAX"](array.copy()), np.array, jax.block_until_ready)
    place = torch_name(device)
    makers: dict[str, Callable[[], tuple[Any, ...]]] = {
        "NumPy": lambda: (np,),
        "PyTorch": lambda: (torch, (("device", torch.device(place)),)),
        "CuPy": lambda: (installed("cupy"),),
        "JAX": lambda: (
            jax.numpy,
            (("device", jax.devices(device.kind)[0 if place == "cpu" else device.index]),),
        ),
    }
    return {
        name: Library(name.lower().removeprefix("py"), peer, adopters[name], *makers[name]())
        for name, peer in peers.items()
    }


def _packing(peer: Peer) -> Library:
    """wgpu takes whole words, in one piece."""

    def upload(array: Any) -> Any:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return peer.upload(np.pad(raw, (0, -len(raw) % 4)) if len(raw) % 4 else raw)

    return Library(None, Peer(upload, peer.download, peer.settle), upload)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    return function(tree)


def downloadable(tree: Any, framework: str | None) -> Callable[[], Any]:
    """What gives device arrays to each call. JAX downloads an array only once, so it gets copies."""
    if framework == "jax":
        return partial(mapped, lambda leaf: leaf.copy().block_until_ready(), tree)
    return lambda: tree


@dataclass(frozen=True)
class Job:
    """`call` is timed, and gets what `prepare` returns."""

    call: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None


class Sweep:
    def __init__(self, device: mf.Device, largest_bytes: int) -> None:
        self.device, self.largest_bytes = device, largest_bytes
        self.libraries = libraries(device)
        self._wait = default_stream_waiter(device)

    def compare(
        self,
        case: str,
        ours: Callable[[str | None], Job | None],
        theirs: Callable[[Library], Job | None],
        check: Callable[[Any], None],
    ) -> Iterator[Row]:
        """Each framework meets its own library, and memferry's arrays the fastest. None sits a case out."""
        plain = {name: job for name, library in self.libraries.items() if (job := theirs(library))}
        frameworks = {"": None} | {name: self.libraries[name].framework for name in plain if name != "wgpu"}
        own = {name: job for name, framework in frameworks.items() if (job := ours(framework))}
        contenders = {f"our {name}": self._settled(job, name, check) for name, job in own.items()}
        contenders |= {name: self._settled(job, name, lambda _: None) for name, job in plain.items()}
        times = race(contenders, round_s=ROUND_S)
        for name in own:
            rivals = {rival: times[rival] for rival in ([name] if name else plain)}
            yield from against_fastest(f"{case}, {name or 'mf.Array'}", times[f"our {name}"], rivals, 1)

    def _settled(self, job: Job, library: str, check: Callable[[Any], None]) -> Contender:
        """Timed until the device is done. JAX and wgpu have streams of their own."""
        call, wait = job.call, self._wait
        if library in ("JAX", "wgpu"):
            settle = self.libraries[library].peer.settle
            return Contender(lambda given: (result := call(given), settle(result))[0], job.prepare, check)
        if self.device.kind == "cpu" and library:
            return Contender(call, job.prepare, check)
        return Contender(lambda given: (call(given), wait())[0], job.prepare, check)
