"""The cases of `memferry bench pooling`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import Case, Contender, Row, race, require_equal, require_torch
from memferry.memory.recipes import POOL_TYPES, parse

BATCHES = 32
TARGET = 4.6


@dataclass(frozen=True)
class Workload:
    batch_size: int
    columns: list[tuple[Any, Any]]  # each as it is stored, and the dtype in which it is uploaded; labels last
    model: Any
    predict: Callable[[list[Any]], Any]


def _images(torch: Any) -> Workload:
    """A 3072-256-10 perceptron on batches of 128 CIFAR-sized images: two arrays a batch."""
    random, nn = np.random.default_rng(0), torch.nn
    labels = random.integers(0, 10, BATCHES * 128)
    patterns = random.integers(0, 128, (10, 3072), np.uint8)
    images = patterns[labels] + random.integers(0, 128, (len(labels), 3072), np.uint8)
    model = nn.Sequential(nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 10))
    return Workload(
        128, [(images, np.float32), (labels, np.int64)], model, lambda inputs: model(inputs[0] / 255)
    )


def _clicks(torch: Any) -> Workload:
    """An embedding and a 221-256-2 perceptron on batches of 1,024 rows of a click log: 40 arrays a batch."""
    random, nn = np.random.default_rng(0), torch.nn
    dense = random.normal(size=(13, BATCHES * 1024))
    sparse = random.integers(0, 1000, (26, BATCHES * 1024), np.int32)
    labels = dense[0] + sparse[0] % 2 > 0.5
    embed, top = (
        nn.Embedding(1000, 8),
        nn.Sequential(nn.Linear(13 + 26 * 8, 256), nn.ReLU(), nn.Linear(256, 2)),
    )

    def predict(inputs: list[Any]) -> Any:
        return top(torch.cat([torch.stack(inputs[:13], 1), embed(torch.stack(inputs[13:], 1)).flatten(1)], 1))

    columns = [
        *((column, np.float32) for column in dense),
        *((column, np.int64) for column in (*sparse, labels)),
    ]
    return Workload(1024, columns, nn.ModuleList([embed, top]), predict)


def cases(device: mf.Device) -> dict[str, Case]:
    torch = require_torch(device)
    return {
        name: partial(compare, name, make, torch, device)
        for name, make in (("Click log", _clicks), ("Images", _images))
    }


class Training:
    """One epoch, each time from the same weights."""

    def __init__(self, workload: Workload, torch: Any, device: mf.Device) -> None:
        self.workload, self.torch, self.device = workload, torch, device
        self.batches = np.split(np.random.default_rng(0).permutation(BATCHES * workload.batch_size), BATCHES)
        model = workload.model.to(device.name)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        self.reset = partial(
            model.load_state_dict, {name: weight.clone() for name, weight in model.state_dict().items()}
        )

    def fetch(self, rows: Any) -> list[Any]:
        """Gather each column on the host, convert it into pinned memory, and upload them."""
        arrays, host = [], mf.get_resource(kind="host")
        for column, dtype in self.workload.columns:
            shape = (len(rows), *column.shape[1:])
            with host.allocate(math.prod(shape) * column.itemsize) as gathered:
                arrays.append(mf.pinned_empty(shape, dtype, device=self.device))
                arrays[-1][...] = column.take(rows, 0, gathered.view(column.dtype, shape), "clip")
        # An Array's memory is from memferry's device resource; framework="torch" would take PyTorch's.
        return [self.torch.from_dlpack(array.__dlpack__()) for array in mf.to_device(arrays, self.device)]

    def check_bytes(self) -> None:
        for tensor, (column, dtype) in zip(self.fetch(self.batches[0]), self.workload.columns, strict=True):
            require_equal(tensor.cpu(), column[self.batches[0]].astype(dtype))

    def epoch(self, fetch: Callable[[Any], list[Any]]) -> float:
        """Returns the last loss."""
        for rows in self.batches:
            *inputs, labels = fetch(rows)
            loss = self.torch.nn.functional.cross_entropy(self.workload.predict(inputs), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return float(loss.item())


def compare(name: str, make: Callable[[Any], Workload], torch: Any, device: mf.Device) -> Iterator[Row]:
    training = Training(make(torch), torch, device)
    expected_loss = training.epoch(training.fetch)
    resident = {rows[0]: training.fetch(rows) for rows in training.batches}

    def through(recipe: str) -> Contender:
        resources = [parse(kind, recipe).build(device) for kind in ("host", "pinned", "device")]

        def within(action: Callable[[], Any]) -> Any:
            with ExitStack() as stack:
                for resource in resources:
                    stack.enter_context(mf.using(resource))
                return action()

        def check(loss: float) -> None:
            within(training.check_bytes)
            require_equal(math.isclose(loss, expected_loss, rel_tol=1e-4), True)

        return Contender(lambda _: within(partial(training.epoch, training.fetch)), training.reset, check)

    compute = Contender(lambda _: training.epoch(lambda rows: resident[rows[0]]), training.reset)
    times = race({"compute": compute, **{recipe: through(recipe) for recipe in ("none", *POOL_TYPES)}})
    target = None if device.kind == "cpu" else TARGET
    for recipe in POOL_TYPES:
        case = f"{name}, an epoch with {recipe} ({times['compute'] / times[recipe]:.0%} compute)"
        yield Row(case, "s", times[recipe], "unpooled", times["none"], target, times)
