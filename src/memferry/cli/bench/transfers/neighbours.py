"""The cases of `memferry bench transfers` in which something else runs at the same time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import memferry as mf
from memferry.cli.bench.beside import launcher, launches_beside, p99, repeating, time_window
from memferry.cli.bench.measure import Case, Contender, Row, gpu_torch, race, random_bytes, require_equal
from memferry.cli.bench.peers import link
from memferry.sizes import KiB, MiB, format_size


def cases(device: mf.Device, largest_bytes: int) -> dict[str, Case]:
    found: dict[str, Case] = {"beside a spinning thread": partial(beside_spinner, device, largest_bytes)}
    if torch := gpu_torch(device):
        batch_bytes = min(largest_bytes, 256 * MiB)
        found["launches beside uploads"] = partial(launches, torch, device, batch_bytes)
        found["offload beside compute"] = partial(offload, torch, device, largest_bytes)
        found["32 threads beside uploads"] = partial(many_threads, torch, device, batch_bytes)
    return found


def _checked_upload(device: mf.Device, data: Any) -> Callable[[], object]:
    require_equal(mf.to_host(mf.to_device(data, device)), data)
    return partial(mf.to_device, data, device)


def beside_spinner(device: mf.Device, nbytes: int) -> Iterator[Row]:
    upload = _checked_upload(device, random_bytes(nbytes))
    contender = {"upload": Contender(lambda _: upload(), lambda: None)}
    alone = race(contender)["upload"]
    with repeating(lambda: [None for _ in range(10_000)]):
        crowded = race(contender)["upload"]
    target = None if device.kind == "cpu" else 0.65
    yield Row(
        f"Upload {format_size(nbytes)} beside a spinning Python thread", "s", crowded, "alone", alone, target
    )


def launches(torch: Any, device: mf.Device, nbytes: int) -> Iterator[Row]:
    data = random_bytes(nbytes)
    case = f"Launches beside {format_size(nbytes)} uploads"
    (latency, rate), uploads_s = launches_beside(torch, _checked_upload(device, data), case, 0.6)
    with repeating(torch.from_numpy(data).cuda):
        plain = time_window(launcher(torch))
    link_s = race({"link": link(device, data, True)})["link"]
    yield from (latency, rate)
    yield Row(rate.case, "/s", rate.ours, "beside .cuda()", len(plain) / sum(plain))
    yield Row(f"{case}, the uploads", "s", uploads_s, "link", link_s, 0.65)


def offload(torch: Any, device: mf.Device, nbytes: int) -> Iterator[Row]:
    data = random_bytes(nbytes)
    tensor = mf.to_device(data, device, framework="torch")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def step(pinned: bool | None) -> Any:
        transfer = None if pinned is None else mf.to_host(tensor, pinned=pinned, wait=False)
        for _ in range(40):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()
        return transfer and transfer.result()

    check = partial(require_equal, expected=data)
    times = race(
        {
            "alone": Contender(step, lambda: None),
            "": Contender(step, lambda: False, check),
            ", pinned=True": Contender(step, lambda: True, check),
        },
        rounds=6,
    )
    for label in ("", ", pinned=True"):
        case = f"A step beside offloading {format_size(nbytes)}{label}"
        yield Row(case, "s", times[label], "alone", times["alone"], 1 / 1.05)


def many_threads(torch: Any, device: mf.Device, nbytes: int) -> Iterator[Row]:
    data = random_bytes(nbytes)
    results = [random_bytes(64 * KiB, seed) for seed in range(32)]
    tensors = mf.to_device(results, device, framework="torch")

    def tail_s(download: Callable[[Any], Any], upload: Callable[[], object]) -> float:
        def work(tensor: Any, expected: Any) -> list[float]:
            times = time_window(partial(download, tensor))
            require_equal(download(tensor), expected)
            return times

        with repeating(upload), ThreadPoolExecutor(32) as threads:
            return p99([sample for times in threads.map(work, tensors, results) for sample in times])

    upload = _checked_upload(device, data)
    plain = {
        ".cpu() beside .cuda()": tail_s(torch.Tensor.cpu, torch.from_numpy(data).cuda),
        ".cpu() beside to_device": tail_s(torch.Tensor.cpu, upload),
    }
    for label, framework in (("", "numpy"), (", PyTorch", "torch")):
        latency = tail_s(partial(mf.to_host, framework=framework), upload)
        for name, theirs in plain.items():
            yield Row(f"32 threads download 64 KiB beside uploads, p99{label}", "s", latency, name, theirs, 1)
