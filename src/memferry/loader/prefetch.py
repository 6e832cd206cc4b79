"""`prefetch`."""

import copy
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from memferry.backends.device import Device
from memferry.loader.ahead import TRAINING, ReadAhead
from memferry.loader.checks import check_transform, whole_number
from memferry.loader.frameworks import framework_named, is_quick_to_upload, with_leaves_changed
from memferry.loader.ranks import find_device
from memferry.loader.waits import FeedStats, Tally
from memferry.transfer.api import land, to_device

_FORWARDED = ("sampler", "batch_sampler", "dataset", "batch_size")
# What gives a batch, whether any of its arrays were set aside, and the source's state after it.
Item = tuple[Callable[[], Any], bool, Any]


def prefetch(
    batches: Iterable[Any],
    device: Any = None,
    *,
    depth: int = 2,
    transform: Callable[[Any], Any] | None = None,
    framework: str | None = None,
) -> "Prefetcher":
    """The same batches on a device. A thread fetches and copies up to `depth` of them ahead of the loop.

    Each is a tree as `to_device` returns it, ready on the stream that is current when the loop takes it.
    `transform` then runs on it, in the loop's own thread.
    """
    if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise TypeError(f"prefetch takes an iterable of batches, not {type(batches).__name__}")
    check_transform(transform)
    place = find_device(device)
    framework_named(framework).check(np.dtype(np.uint8), place)
    # Trainers look for state_dict on the class, so only a source that has one may give a class that does.
    kind = StatefulPrefetcher if hasattr(batches, "state_dict") else Prefetcher
    return kind(batches, place, whole_number("depth", depth, 1), transform, framework)


class Prefetcher:
    """What `prefetch` returns. Each loop over it is a new pass over the source, and ends the one before."""

    def __init__(
        self,
        source: Any,
        device: Device,
        depth: int,
        transform: Callable[[Any], Any] | None,
        framework: str | None,
    ) -> None:
        self.source, self.device = source, device
        self._depth, self._transform, self._framework = depth, transform, framework
        self._tally = Tally(("source", "copy", TRAINING))
        self._last: tuple[_Pass, ReadAhead] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return bool(self.source)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.source, name)
        if name == "set_epoch":
            for holder in [self.source, *[getattr(self.source, each, None) for each in _FORWARDED]]:
                if hasattr(holder, name):
                    return partial(self._set_epoch, holder)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[Any]:
        lost = self._end_pass()
        run = _Pass(self.source, isinstance(self, StatefulPrefetcher), self.device, self._framework)
        if lost and run.is_one_shot:
            warnings.warn(
                f"{lost} batches were read ahead and dropped when the last loop was left, and the source "
                "cannot start again; to go on where a loop stopped, keep one iter() of the prefetcher",
                stacklevel=2,
            )
        ahead = ReadAhead(run.copies, self.device, self._depth, self._tally)
        self._last = run, ahead
        with closing(run.items(ahead)) as items:
            for item in items:
                held = [self._deliver(run, *item)]
                del item
                yield held.pop()  # so that the loop alone keeps the batch
        self._last = None

    def stats(self) -> FeedStats:
        """Whether the loop waited, and on which stage: "source", "copy" or "training"."""
        return self._tally.stats()

    def _set_epoch(self, holder: Any, *arguments: Any, **options: Any) -> Any:
        # The position at which a loop was left is no longer where the next one will start.
        if self._last is not None and self._last[1].is_stopped and not self._last[0].is_one_shot:
            self._end_pass()
        return holder.set_epoch(*arguments, **options)

    def _deliver(self, run: "_Pass", take: Callable[[], Any], has_asides: bool, state: Any) -> Any:
        _, batch = take()  # which hands the arrays to this thread's stream
        if has_asides:
            batch = with_leaves_changed(batch, _taken_back)
        if self._transform is not None:
            batch = self._transform(batch)
        run.state = state
        run.delivered += 1
        self._tally.batches += 1
        return batch

    def _end_pass(self) -> int:
        """Returns how many batches it had taken from the source in vain."""
        if self._last is None:
            return 0
        run, ahead = self._last
        ahead.stop(None)
        self._last = None
        return run.fetched - run.delivered


class StatefulPrefetcher(Prefetcher):
    def state_dict(self) -> Any:
        """The source's state as it was after the last batch that the loop received."""
        return self.source.state_dict() if self._last is None else copy.deepcopy(self._last[0].state)

    def load_state_dict(self, state: Any) -> None:
        self._end_pass()
        self.source.load_state_dict(state)


class _Pass:
    """It is made in the loop's thread, where a DataLoader should draw its seed and fork its workers."""

    def __init__(self, source: Any, is_stateful: bool, device: Device, framework: str | None) -> None:
        self._batches = [iter(source)]
        self._stateful = source if is_stateful else None
        self._device, self._framework = device, framework
        self.is_one_shot = self._batches[0] is source
        self._is_at_hand = type(source) in (list, tuple)
        self.fetched = self.delivered = 0
        self.state = self._snapshot()
        torch = sys.modules.get("torch")
        has_torch = device.kind == "cuda" and torch is not None and torch.cuda.is_available()
        self._streams = framework_named(framework or ("torch" if has_torch else None))
        self._loop_stream = self._streams.current_stream(device)
        self._own_stream = device.companion("prefetch")
        self._on_own_stream = None
        # On the loop's stream, a copy from a pinned tensor would queue behind the steps that should hide it.
        if has_torch:
            self._own_stream.wait(self._loop_stream)
            self._on_own_stream = framework_named("torch").allocating_on(self._own_stream)

    def items(self, ahead: ReadAhead) -> Generator[Item, None, None]:
        """A list of small batches leaves a thread nothing to hide, so it starts at the first other one."""
        if self._is_at_hand:
            upload = partial(to_device, device=self._device, framework=self._framework)
            for batch in self._batches[0]:
                tree, has_asides = _movable(batch)
                if ahead.is_stopped or not is_quick_to_upload(tree, self._device):
                    self._batches[0] = chain([batch], self._batches[0])
                    break
                self.fetched += 1
                yield partial(upload, tree), has_asides, None
            else:
                if not ahead.is_stopped:
                    return
        yield from ahead.items(self._streams.current_stream)

    def copies(self, ahead: ReadAhead) -> Generator[Item, None, None]:
        batches = self._batches.pop()  # so that the source lets go of its workers when this thread ends
        with self._on_own_stream or nullcontext():
            while True:
                ahead.await_room()
                ahead.enter("source")
                try:
                    fetched = [next(batches)]
                except StopIteration:
                    return
                self.fetched += 1
                state = self._snapshot()
                ahead.enter("copy")
                yield *self._copied(fetched.pop()), state

    def _copied(self, batch: Any) -> tuple[Callable[[], Any], bool]:
        """The copy is over on return, as the source may reuse its arrays."""
        tree, has_asides = _movable(batch)
        transfer = land(tree, self._framework, self._own_stream, self._loop_stream)
        transfer.result()  # JAX's arrays are made by the first caller
        return transfer.result, has_asides

    def _snapshot(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())


class _Aside:
    """Hides a NumPy array of strings, objects or times, which has no place on a device."""

    def __init__(self, array: Any) -> None:
        self.array = array


def _movable(batch: Any) -> tuple[list[Any], bool]:
    """A tree for the batch, and whether any arrays were set aside. In a list, even a number is a tree."""
    kept = with_leaves_changed(batch, _set_aside)
    return [None, kept], kept is not batch


def _set_aside(leaf: Any) -> Any:
    return _Aside(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSTUMm" else leaf


def _taken_back(leaf: Any) -> Any:
    return leaf.array if type(leaf) is _Aside else leaf
