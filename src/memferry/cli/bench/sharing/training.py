"""Two repeatable trainings, with DataLoader workers, a side stream for uploads and a captured graph."""

import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import memferry as mf
from memferry.cli.bench.measure import gpu_torch
from memferry.cli.bench.sharing.turns import take_turn

CLASSES = 100
DISTINCT_BATCHES = 4
WARM_UP_STEPS = 3

# The parameters, the function from inputs to logits, and the shape of a batch of inputs.
Model = tuple[Any, Callable[[Any], Any], tuple[int, ...]]
Epoch = Callable[[], tuple[list[float], list[float]]]


def _resnet(nn: Any) -> Model:
    """ResNet-18, on 128 images of 128 x 128."""

    def convolution(channels: int, width: int, size: int, stride: int) -> Any:
        return nn.Sequential(
            nn.Conv2d(channels, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width)
        )

    stem = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    bodies, shortcuts, head = nn.ModuleList(), nn.ModuleList(), nn.Linear(512, CLASSES)
    for channels, width in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = width // channels
        bodies.append(
            nn.Sequential(convolution(channels, width, 3, stride), nn.ReLU(), convolution(width, width, 3, 1))
        )
        shortcuts.append(nn.Identity() if stride == 1 else convolution(channels, width, 1, stride))

    def predict(images: Any) -> Any:
        features = stem(images)
        for body, shortcut in zip(bodies, shortcuts, strict=True):
            features = (body(features) + shortcut(features)).relu()
        return head(features.mean((2, 3)))

    return nn.ModuleList([stem, bodies, shortcuts, head]), predict, (128, 3, 128, 128)


def _transformer(nn: Any) -> Model:
    """Four layers of width 512, on 32 sequences of 256 patches."""
    layers = [nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Linear(64, 512), *layers, nn.Linear(512, CLASSES))
    return model, lambda patches: model(patches).mean(1), (32, 256, 64)


def _uploaded(torch: Any, loader: Any, side: Any) -> Iterator[list[Any]]:
    main = torch.cuda.current_stream()
    for batch in loader:
        with torch.cuda.stream(side):
            tensors = [tensor.cuda(non_blocking=True) for tensor in batch]
        main.wait_stream(side)
        for tensor in tensors:
            tensor.record_stream(main)
        yield tensors


def _epoch(torch: Any, batches: Iterator[Any], step: Callable[..., Any]) -> tuple[list[float], list[float]]:
    """The losses, and the seconds from each step's end to the next one's."""
    losses, ends = [], []
    for tensors in batches:
        losses.append(step(*tensors))
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    times = [one.elapsed_time(other) / 1000 for one, other in itertools.pairwise(ends[WARM_UP_STEPS:])]
    return torch.stack(losses).tolist(), times


def _captured(torch: Any, step: Callable[..., Any], example: Any) -> Callable[..., Any]:
    inputs, graph, side = [tensor.cuda() for tensor in example], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            step(*inputs)
    with torch.cuda.graph(graph, stream=side):
        loss = step(*inputs)

    def replay(*tensors: Any) -> Any:
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.replay()
        return loss.clone()

    return replay


def _prepare(torch: Any, make: Callable[[Any], Model], steps: int) -> dict[str, Epoch]:
    """An eager epoch and a replayed one, warmed up."""
    torch.manual_seed(0)
    model, predict, shape = make(torch.nn)
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.01, momentum=0.9)
    distinct = [
        (torch.randint(256, shape, dtype=torch.uint8), torch.randint(CLASSES, shape[:1]))
        for _ in range(DISTINCT_BATCHES)
    ]
    batches = list(itertools.islice(itertools.cycle(distinct), steps))
    workers = {"num_workers": 3, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=True, **workers)
    side = torch.cuda.Stream()

    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(predict(inputs / 255), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def epoch(step: Callable[..., Any]) -> tuple[list[float], list[float]]:
        return _epoch(torch, _uploaded(torch, loader, side), step)

    epoch(step)
    return {"graph": partial(epoch, _captured(torch, step, batches[0])), "eager": partial(epoch, step)}


def training(steps: int = 24, turns: int = 3) -> dict[str, Any]:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch = gpu_torch(mf.device())
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    models = {"ResNet-18": _resnet, "a transformer": _transformer}
    epochs = {model: _prepare(torch, make, steps) for model, make in models.items()}
    findings: dict[str, Any] = {model: {"losses": []} for model in models}
    for model, phase in itertools.product(models, ("eager", "graph")):
        times = []
        for _ in range(turns):
            take_turn()
            losses, seconds = epochs[model][phase]()
            findings[model]["losses"] += losses
            times += seconds
        findings[model][phase] = statistics.median(times)
    return findings
