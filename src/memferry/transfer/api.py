"""`to_device`, `to_host` and `copy`."""

from typing import Any

import cython
from cython.cimports.memferry.arrays import trees
from cython.cimports.memferry.arrays.create import is_read_by_cpu
from cython.cimports.memferry.arrays.frameworks import lookup
from cython.cimports.memferry.backends import discovery
from cython.cimports.memferry.backends.base import HOST, PINNED
from cython.cimports.memferry.memory.registry import current
from cython.cimports.memferry.transfer.extents import extents_of
from cython.cimports.memferry.transfer.handle import finish_tree, hand_over, new_transfer
from cython.cimports.memferry.transfer.plan import new_plan
from cython.cimports.memferry.transfer.staging import SMALL_BYTES

from memferry.arrays import dtypes
from memferry.arrays.frameworks.base import Framework
from memferry.arrays.view import View
from memferry.backends.device import Device, Stream
from memferry.errors import OutOfMemory, report_slow_path
from memferry.system.profiling import profiled
from memferry.transfer.extents import Extents
from memferry.transfer.handle import Transfer
from memferry.transfer.plan import Plan


@profiled
def to_device(
    data: Any, device: Any = None, *, stream: Any = None, framework: str | None = None, wait: bool = True
) -> Any:
    """Copy an array, or a tree of arrays, into new memory on a device.

    On return the source may be changed or dropped, and the result is ready on `stream` (by default, the
    current stream of the result's framework). With `wait=False` this returns a `Transfer` at once.

    `framework` is "torch", "cupy", "jax" or, on a CPU device, "numpy". Left out, a tensor gives a tensor
    and anything else an `Array`. A Vulkan device holds `Array`s only.
    """
    place = discovery.device_for(device, stream)
    named = cython.declare(Stream, None if stream is None else place.as_stream(stream))
    chosen = _chosen_for(place, framework)
    sources: list[View] = []
    skeleton = trees.flatten(data, sources)
    plan = new_plan(named, wait)
    plan.may_leave_early = True
    targets = allocate_results(sources, chosen, place, named, wait, plan)
    return _run(plan, targets, sources, skeleton, chosen, named, wait)


def land(data: Any, framework: str | None, own: Stream, producer: Stream) -> Transfer:
    """`to_device` for another thread, to whose stream the transfer then hands its arrays.

    `own` is a stream that no training step is on. `producer` may still be writing device arrays in `data`.
    """
    source = cython.declare(View)
    chosen = _chosen_for(own.device, framework)
    sources: list[View] = []
    skeleton = trees.flatten(data, sources)
    after = None
    for source in sources:
        if source.device is not None and own.device.kind == "cuda":
            after = producer
    is_idle = own.done()  # then a blocking copy on it spares the background threads
    targets = allocate_results(sources, chosen, own.device, own if is_idle else None, is_idle, None)
    return _run(new_plan(after, is_idle), targets, sources, skeleton, chosen, None, False)


def _chosen_for(place: Device, framework: str | None) -> Framework | None:
    chosen = lookup.by_name(framework)
    return lookup.own_arrays if chosen is None and place.started().opaque else chosen


def allocate_results(
    sources: list[View],
    chosen: Framework | None,
    place: Device,
    named: Stream | None,
    wait: bool,
    plan: Plan | None,
) -> list[Any]:
    """A new device array for each source, on the stream that lets it be filled soonest."""
    source = cython.declare(View)
    maker = cython.declare(Framework)
    total_bytes = cython.declare(cython.size_t, 0)
    for source in sources:
        total_bytes += source.nbytes
    targets = [None] * len(sources)
    for maker in _makers(chosen, sources):
        consumer = maker.current_stream(place) if named is None else named
        if consumer.ref.handle:
            consumer.refuse_capture()
        # Memory from the consumer's own stream could be filled only after what that stream holds now.
        in_line = (
            total_bytes <= SMALL_BYTES
            and (wait or named is not None)
            and maker.can_allocate_on(consumer)
            and not is_read_by_cpu(maker, consumer)
        )
        if plan is not None and not in_line:
            plan.may_leave_early = False
        # While that stream is idle its memory is as good, and PyTorch then has no second stream to track.
        if not in_line and wait and maker.can_allocate_on(consumer):
            in_line = consumer.done()
        home = consumer if in_line else place.companion("arrivals")
        context = None if in_line else maker.allocating_on(home)
        if context is None:
            _allocate(targets, sources, chosen, maker, home)
        else:
            with context:
                _allocate(targets, sources, chosen, maker, home)
    return targets


def _makers(chosen: Framework | None, sources: list[View]) -> list[Framework]:
    makers = []
    for source in sources:
        maker = lookup.for_result(chosen, source)
        if maker not in makers:
            makers.append(maker)
    return makers


def _allocate(
    targets: list[Any], sources: list[View], chosen: Framework | None, maker: Framework, home: Stream
) -> int:
    source = cython.declare(View)
    model = cython.declare(View)
    models = cython.declare(dict, {} if len(sources) > 1 else None)  # by shape
    for index, source in enumerate(sources):
        if lookup.for_result(chosen, source) is not maker:
            continue
        repeatable = models is not None and source.row_major
        model = models.get(source.shape) if repeatable else None
        if model is not None and model.dtype is source.dtype:
            targets[index] = maker.allocate_like(model)
        else:
            targets[index] = maker.allocate(source.shape, maker.result_strides(source), _native(source), home)
            if repeatable:
                models[source.shape] = targets[index]
    return 0


@profiled
def to_host(
    data: Any,
    *,
    out: Any = None,
    pinned: bool = False,
    stream: Any = None,
    framework: str | None = None,
    wait: bool = True,
) -> Any:
    """Copy an array, or a tree of arrays, to the host, after the work that its own stream and `stream` hold.

    The result is `out`, or else new memory from the host pool or, if `pinned`, the pinned pool. On return
    the bytes are there. With `wait=False` this returns a `Transfer` at once.

    `framework` is "numpy", "torch" or "jax". Left out, a tensor gives a tensor and anything else NumPy.
    """
    chosen = lookup.by_name(framework)
    if out is not None:
        if pinned:
            raise ValueError("pinned=True asks for new memory, so it cannot go with out=")
        return _copy(out, data, stream, wait, True)
    sources: list[View] = []
    skeleton = trees.flatten(data, sources)
    targets = [host_result(source, lookup.for_result(chosen, source), pinned) for source in sources]
    return _run(new_plan(stream, wait), targets, sources, skeleton, chosen, None, wait)


@profiled
def copy(dst: Any, src: Any, *, stream: Any = None) -> Transfer:
    """Start copying `src` into `dst`: arrays or like trees, anywhere, of one shape and dtype.

    A `Buffer` matches any array of its size. The copy comes after the work that both ends' streams and
    `stream` hold, and later work on `stream` sees its bytes. The transfer's result is `dst`.
    """
    return _copy(dst, src, stream, False, False)


def _native(view: View) -> Any:
    return dtypes.native(view.dtype) if view.swap_unit else view.dtype


def host_result(source: View, framework: Framework, pinned: bool) -> View:
    strides, dtype = framework.result_strides(source), _native(source)
    if pinned:
        try:
            return framework.allocate_host(
                source.shape, strides, dtype, current(discovery.device(source.device), PINNED)
            )
        except OutOfMemory:
            report_slow_path(
                "pinned memory is used up, so to_host(pinned=True) gives pageable memory", warn=True
            )
    return framework.allocate_host(source.shape, strides, dtype, current(None, HOST))


def _run(
    plan: Plan,
    targets: list[Any],
    sources: list[View],
    skeleton: Any,
    chosen: Framework | None,
    named: Stream | None,
    wait: bool,
) -> Any:
    """Fill new arrays, and return their tree or its `Transfer`."""
    source = cython.declare(View)
    result = trees.rebuild(skeleton, iter([cython.cast(View, target).owner for target in targets]))
    for index, source in enumerate(sources):
        if not wait:
            cython.cast(Framework, source.framework).secure(source, False)
        plan.add(targets[index], source)
    plan.run()
    if wait:
        hand_over(targets, named, True)
        return finish_tree(result, chosen) if targets and chosen is not None and chosen.wraps_late else result
    transfer = new_transfer(plan.jobs, result, targets, chosen)
    if named is not None:
        transfer.hand_over(named)
    return transfer


def _copy(dst: Any, src: Any, stream: Any, blocking: bool, to_host: bool) -> Any:
    target = cython.declare(View)
    source = cython.declare(View)
    sources: list[View] = []
    targets: list[View] = []
    trees.align(trees.flatten(src, sources), dst, targets)
    pairs = [matched(targets[index], sources[index]) for index in range(len(sources))]
    plan = new_plan(stream, blocking)
    written = cython.declare(Extents, _written_among(pairs) if len(pairs) > 1 else None)
    for target, source in pairs:
        if to_host and target.device is not None:
            raise ValueError(f"out= must be in host memory, not on {target.device}; use mf.copy()")
        cython.cast(Framework, source.framework).secure(source, False)
        cython.cast(Framework, target.framework).secure(target, True)
        if written is not None and written.overlap(source):
            source = plan.snapshot(source)
        plan.add(target, source)
    plan.run()
    return dst if blocking else new_transfer(plan.jobs, dst, [], None)


def _written_among(pairs: list[tuple[View, View]]) -> Extents | None:
    """Leaves move in any order, so one may overwrite another's source. None if the ends lie apart."""
    targets = {cython.cast(View, target).device for target, _ in pairs}
    if targets.isdisjoint([cython.cast(View, source).device for _, source in pairs]):
        return None
    return extents_of([pair[0] for pair in pairs])


def matched(dst: View, src: View) -> tuple[View, View]:
    """The two ends with one shape and type, or an error that says why they cannot be."""
    if dst.readonly:
        raise ValueError("the target is read-only")
    if dst.repeats_elements():
        raise ValueError("the target is a broadcast view, whose elements share memory")
    if dst.raw or src.raw:
        if dst.nbytes != src.nbytes:
            raise ValueError(
                f"the sizes differ: the source has {src.nbytes:,} bytes and the target {dst.nbytes:,}"
            )
        if dst.raw:
            return dst.part(dst.address, src.shape, None, src.dtype), src
        return dst, src.part(src.address, dst.shape, None, dst.dtype)
    if dst.shape != src.shape:
        raise ValueError(f"the shapes differ: the source has {src.shape} and the target {dst.shape}")
    if _native(dst) != _native(src):
        raise ValueError(f"the dtypes differ: the source has {src.dtype} and the target {dst.dtype}")
    return dst, src
