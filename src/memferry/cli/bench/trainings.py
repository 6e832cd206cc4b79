"""Three real PyTorch trainings, and the allocations that they make on a GPU."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from memferry.traces.replay import Script

STEPS = 30

# A model, and the loss of each step in turn.
Training = tuple[Any, Iterator[Any]]


def _cnn(torch: Any) -> Training:
    """A VGG-style network with batch norm, on batches of 64 images of 128 x 128."""
    nn, layers, channels = torch.nn, [], 3
    for width in (64, 128, 256, 512):
        for _ in range(2):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return model, (
        nn.functional.cross_entropy(model(torch.randn(64, 3, 128, 128)), torch.randint(1000, (64,)))
        for _ in range(STEPS)
    )


def _transformer(torch: Any) -> Training:
    """A 6-layer language model of width 512, on 32 sequences whose length varies from 32 to 512."""
    nn, words = torch.nn, 16_000
    layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(words, 512), *layers, nn.Linear(512, words))
    batches = (
        torch.randint(words, (32, int(length)))
        for length in np.random.default_rng(0).integers(32, 513, STEPS)
    )
    return model, (nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()) for ids in batches)


def _embeddings(torch: Any) -> Training:
    """A click model: 12 embedding tables of up to a million rows, on 8,192 bags of varying length."""
    nn, random = torch.nn, np.random.default_rng(0)
    tables = [nn.Embedding(int(rows), 64) for rows in np.geomspace(100, 1_000_000, 12)]
    top = nn.Sequential(
        nn.Linear(12 * 64, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 1)
    )

    def loss() -> Any:
        bags = [
            table(torch.randint(len(table.weight), (8192, int(random.integers(1, 40))))).mean(1)
            for table in tables
        ]
        return nn.functional.binary_cross_entropy_with_logits(top(torch.cat(bags, 1)), torch.rand(8192, 1))

    return nn.ModuleList([*tables, top]), (loss() for _ in range(STEPS))


TRAININGS: dict[str, Callable[[Any], Training]] = {
    "CNN": _cnn,
    "transformer": _transformer,
    "embeddings": _embeddings,
}


@dataclass(frozen=True)
class Recording:
    script: Script
    peak_used_bytes: int
    peak_reserved_bytes: int  # by PyTorch's allocator


def _train(torch: Any, name: str) -> None:
    with torch.device("cuda"):
        model, losses = TRAININGS[name](torch)
        optimizer = torch.optim.AdamW(model.parameters())
        for loss in losses:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def allocator_events(torch: Any, name: str) -> list[dict[str, Any]]:
    """What PyTorch's allocator does during a training that starts from an empty cache."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        _train(torch, name)
        return list(torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()])
    finally:
        torch.cuda.memory._record_memory_history(None)
        torch.cuda.empty_cache()


def _peak(events: list[dict[str, Any]], grows: str, shrinks: str) -> int:
    signs = {grows: 1, shrinks: -1}
    return int(np.cumsum([signs.get(event["action"], 0) * event["size"] for event in events]).max())


@cache
def record(torch: Any, name: str) -> Recording:
    events = allocator_events(torch, name)
    blocks = [event for event in events if event["action"] in ("alloc", "free_completed")]
    columns = [np.array([event[key] for event in blocks], np.uint64) for key in ("addr", "size", "stream")]
    script = Script.from_events(np.array([event["action"] != "alloc" for event in blocks]), *columns)
    return Recording(
        script, _peak(events, "alloc", "free_completed"), _peak(events, "segment_alloc", "segment_free")
    )
