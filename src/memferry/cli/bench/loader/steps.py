"""The cases of `memferry bench loader` that feed a training step."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.loader.table import ClickLog
from memferry.cli.bench.measure import Contender, Row, race, require_equal
from memferry.cli.bench.tables import CARDINALITIES, DENSE
from memferry.sizes import format_size

EMBEDDING_WIDTH, LARGEST_TABLE_ROWS = 128, 1_000_000
IMAGE_SHAPE, IMAGES_TO_A_BATCH, IMAGE_STEPS = (3, 224, 224), 256, 40
_PATCH = 768


def _layers(torch: Any, *widths: int) -> Any:
    pairs = [(torch.nn.Linear(*sizes), torch.nn.ReLU()) for sizes in pairwise(widths)]
    return torch.nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def _trainer(
    torch: Any, device: mf.Device, model: Any, loss_of: Callable[[Any], Any]
) -> Callable[[Any], None]:
    """A pass of SGD over some batches, until the device has finished."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            with torch.autocast(device.kind, torch.bfloat16, enabled=device.kind == "cuda"):
                loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        device.synchronize()

    return train


def dlrm(log: ClickLog, batch_size: int) -> Iterator[Row]:
    """MLPerf's layers and dot interaction, with sparse gradients. The start of the epoch is timed too."""
    torch, nn = log.torch, log.torch.nn
    sizes = [min(count, LARGEST_TABLE_ROWS, log.rows) for count in CARDINALITIES.values()]
    with torch.device(log.device.name):
        limits, firsts = torch.tensor(sizes), torch.tensor([0, *accumulate(sizes[:-1])])
        upper, lower = torch.triu_indices(len(sizes) + 1, len(sizes) + 1, 1)
        pairs = upper * (len(sizes) + 1) + lower
        tables = nn.Embedding(sum(sizes), EMBEDDING_WIDTH, sparse=True)
        bottom = _layers(torch, len(DENSE), 512, 256, EMBEDDING_WIDTH)
        top = _layers(torch, EMBEDDING_WIDTH + len(pairs), 1024, 1024, 512, 256, 1)
    nn.init.normal_(tables.weight, std=0.05)

    def loss_of(batch: dict[str, Any]) -> Any:
        dense = bottom(batch["dense"])
        vectors = torch.cat([dense[:, None], tables(batch["sparse"] % limits + firsts).to(dense.dtype)], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, pairs)
        logits = top(torch.cat([dense, products], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())

    train, loader = (
        _trainer(torch, log.device, nn.ModuleList([tables, bottom, top]), loss_of),
        log.loader(batch_size),
    )
    resident = list(loader)
    log.check(resident)
    ways = {"fed": loader, "resident": resident}
    times = race(
        {
            name: Contender(train, partial(iter, batches), repeats=len(loader))
            for name, batches in ways.items()
        },
        2,
    )
    yield Row("A DLRM step", "s", times["fed"], "data on the device", times["resident"], log.target(1 / 1.05))


def images(torch: Any, device: mf.Device, largest_bytes: int) -> Iterator[Row]:
    """Layers over each image's patches. The wait for the first batch is timed too."""
    count = max(1, min(IMAGES_TO_A_BATCH, largest_bytes // (8 * 4 * math.prod(IMAGE_SHAPE))))
    arrays = [np.random.default_rng(seed).random((count, *IMAGE_SHAPE), np.float32) for seed in range(4)]
    model = _layers(torch, *[_PATCH, 4 * _PATCH] * 3, _PATCH).to(device.name)
    train = _trainer(torch, device, model, lambda batch: model(batch.view(-1, _PATCH)).square().mean())
    tensors, steps = list(map(torch.from_numpy, arrays)), min(IMAGE_STEPS, 2 * count)

    def epoch(batches: list[Any]) -> list[Any]:
        return [batches[step % len(batches)] for step in range(steps)]

    sources = {"NumPy": arrays} | (
        {"pinned": [each.pin_memory() for each in tensors]} if device.kind == "cuda" else {}
    )
    for source in sources.values():
        for batch, array in zip(mf.prefetch(source, device, framework="torch"), arrays, strict=True):
            require_equal(mf.to_host(batch, framework="numpy"), array)
    ways: dict[str, Any] = {
        name: partial(iter, mf.prefetch(epoch(source), device, framework="torch"))
        for name, source in sources.items()
    }
    ways["resident"] = partial(iter, epoch([tensor.to(device.name) for tensor in tensors]))
    times = race({name: Contender(train, batches, repeats=steps) for name, batches in ways.items()}, 4)
    # Apart from the others: it lets the device cool down, which would favour whatever came next.
    plain = Contender(train, lambda: (tensor.to(device.name) for tensor in tensors), repeats=len(tensors))
    times |= race({"plain": plain})
    case, target = (
        f"A step on {format_size(arrays[0].nbytes)} of images",
        None if device.kind == "cpu" else 1 / 1.03,
    )
    for name in sources:
        yield Row(
            f"{case}, prefetch of {name}", "s", times[name], "data on the device", times["resident"], target
        )
    yield Row(f"{case}, prefetch of NumPy", "s", times["NumPy"], ".to(device) in the loop", times["plain"])
