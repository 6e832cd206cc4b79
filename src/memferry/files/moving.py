"""The transfer layer's calls, for views that are in hand already. A checkpoint can have 100,000."""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.memferry.arrays import trees
from cython.cimports.memferry.arrays.frameworks import lookup
from cython.cimports.memferry.backends.base import HOST
from cython.cimports.memferry.memory.registry import current
from cython.cimports.memferry.transfer.api import allocate_results, host_result, matched
from cython.cimports.memferry.transfer.handle import hand_over
from cython.cimports.memferry.transfer.job import FINISHED
from cython.cimports.memferry.transfer.plan import new_plan

from memferry.arrays.frameworks.base import BYTE, Framework
from memferry.arrays.view import View
from memferry.backends.device import Device
from memferry.files.collector import paused_for
from memferry.transfer.job import Job
from memferry.transfer.plan import Plan

Advance = Callable[[int], object]  # told of each further number of bytes that have moved

# An array that must change its layout passes through a copy. These are made in batches.
BATCH_BYTES = cython.declare(cython.size_t, 64 << 20)
BATCH_ARRAYS = cython.declare(cython.Py_ssize_t, 1024)
SMALL_ARRAY_BYTES = cython.declare(cython.size_t, 256 << 10)


def view_of(array: Any, role: str) -> View:
    view = lookup.read(array, True)
    if view is None:
        raise TypeError(f"{role} must be one array, not {type(array).__name__}")
    return view


def views_by_path(tree: Any) -> list[tuple[tuple[Any, ...], View]]:
    """Each array of a tree, with the keys and indices that lead to it."""
    views: list[View] = []
    paths: list[tuple[Any, ...]] = []
    trees.list_paths(trees.flatten(tree, views), (), paths)
    return list(zip(paths, views, strict=True))


def identity(view: View) -> tuple[Any, ...]:
    """Equal for arrays that are one and the same, as tied weights are."""
    return view.address, view.shape, view.strides, view.dtype, view.framework


def writable_pair(target: View, source: View) -> tuple[View, View]:
    """The ends of a copy into a user's array, or a ValueError that says why there can be none."""
    return matched(target, source)


def extents(sources: list[View]) -> dict[Any, "Extent"]:
    """Where the views lie in each file."""
    source = cython.declare(View)
    extent = cython.declare(Extent)
    found: dict[Any, Extent] = {}
    for source in sources:
        extent = found.get(source.file)
        if extent is None:
            extent = found[source.file] = Extent()
            extent.low = source.low
        extent.nbytes += source.nbytes
        extent.low, extent.high = min(extent.low, source.low), max(extent.high, source.high)
    return found


class Extent:
    nbytes: int  # less than the distance from `low` to `high` if there are gaps
    low: int
    high: int


def new_arrays(sources: list[View], device: Device | None, framework: str | None) -> list[View]:
    """Memory for each source, on a device or the host. `finish` gives the arrays once they are filled."""
    maker = cython.declare(Framework, lookup.for_result(lookup.by_name(framework), None))
    with paused_for(len(sources)):
        if device is None:
            return [host_result(source, maker, False) for source in sources]
        return allocate_results(sources, maker, device, None, True, None)


def finish(targets: list[View]) -> list[Any]:
    target = cython.declare(View)
    hand_over(targets, None, True)
    arrays = []
    for target in targets:
        wraps_late = cython.cast(Framework, target.framework).wraps_late
        arrays.append(target.framework.finish(target.owner) if wraps_late else target.owner)
    return arrays


def copy_views(targets: list[View], sources: list[View], progress: Advance | None = None) -> None:
    """Block until each source is in its target. Either may be in a local file."""
    planned = 0
    while planned < len(sources):
        plan = new_plan(None, True)
        plan.progress = progress
        with paused_for(len(sources)):
            planned = _plan_batch(plan, targets, sources, planned)
        plan.run()


def _plan_batch(plan: Plan, targets: list[View], sources: list[View], first: int) -> int:
    """Add pairs from `first` on, and return the index of the first that is left."""
    rearranged_bytes = cython.declare(cython.size_t, 0)
    for index in range(first, len(sources)):
        target, source = cython.cast(View, targets[index]), cython.cast(View, sources[index])
        is_alike = target.is_laid_out_like(source)
        if not is_alike or target.swap_unit != source.swap_unit:
            if rearranged_bytes and rearranged_bytes + source.nbytes > BATCH_BYTES:
                return index
            rearranged_bytes += source.nbytes
            # A kernel transposes many times faster than the lanes.
            if not is_alike and source.device is not None and source.framework.can_assign:
                source = plan.rearranged(source, target.strides)
        plan.add(target, source)
    return len(sources)


def are_many_and_small(sources: list[View]) -> bool:
    """Whether making their arrays takes about as long as filling them, or longer."""
    nbytes = cython.declare(cython.size_t, 0)
    for index in range(len(sources)):
        nbytes += cython.cast(View, sources[index]).nbytes
    return len(sources) > BATCH_ARRAYS and nbytes < len(sources) * SMALL_ARRAY_BYTES


def fetch_in_batches(
    sources: list[View], device: Device, framework: str | None, progress: Advance | None
) -> list[Any]:
    """New arrays, filled from local files. Each batch travels while the next one is made."""
    job = cython.declare(Job)
    targets: list[View] = []
    running: list[Job] = []
    with paused_for(len(sources)):
        for first in range(0, len(sources), BATCH_ARRAYS):
            batch = sources[first : first + BATCH_ARRAYS]
            targets += new_arrays(batch, device, framework)
            plan = new_plan(None, device.kind == "cpu" or len(targets) == len(sources))
            plan.progress = progress
            for index in range(first, len(targets)):
                plan.add(targets[index], sources[index])
            for job in running:
                job.drive(FINISHED)
                job.cargo.report(job.cargo.nbytes)
            plan.run()
            running = plan.jobs
        arrays = finish(targets)
        targets.clear()  # which spares the collector a look at them
    return arrays


def mark_written(targets: list[View]) -> None:
    """Tell the libraries whose arrays are about to be overwritten."""
    target = cython.declare(View)
    for target in targets:
        cython.cast(Framework, target.framework).secure(target, True)


def snapshot(header: bytes, places: list[View], sources: list[View], nbytes: int) -> View:
    """A whole file's bytes in host memory. The addresses of `places` are offsets in that file."""
    place = cython.declare(View)
    image = lookup.own_arrays.allocate_host((nbytes,), (1,), BYTE, current(None, HOST))
    memoryview(image.owner)[: len(header)] = header
    targets = []
    with paused_for(len(sources)):
        for place in places:
            target = image.part(image.address + place.address, place.shape, place.strides, place.dtype)
            target.fresh = True
            targets.append(target)
    copy_views(targets, sources)
    return image


def is_tensor(view: View) -> bool:
    return lookup.for_result(None, view) is not lookup.own_arrays
