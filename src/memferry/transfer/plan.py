"""From pairs of arrays to running jobs.

The pipeline wants a dense array on the device. Anything else is rearranged first or afterwards: by the
array's own library where it has kernels, else through the host.
"""

import math
from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.memferry.arrays.frameworks import lookup
from cython.cimports.memferry.arrays.view import outermost_first
from cython.cimports.memferry.backends import discovery
from cython.cimports.memferry.backends.base import HOST, PINNED
from cython.cimports.memferry.memory.registry import current
from cython.cimports.memferry.transfer import conductor
from cython.cimports.memferry.transfer.cargo import ACROSS, DOWN, UP, Direction, new_cargo
from cython.cimports.memferry.transfer.host_job import run_on_host
from cython.cimports.memferry.transfer.job import FINISHED, FLUSHED, NUDGED, RETIRED
from cython.cimports.memferry.transfer.route import new_precedence
from cython.cimports.memferry.transfer.staging import SMALL_BYTES

from memferry.arrays.frameworks.base import BYTE, Framework
from memferry.arrays.view import View
from memferry.backends.base import Backend
from memferry.backends.device import Device, Stream
from memferry.backends.discovery import started_devices
from memferry.errors import report_slow_path
from memferry.transfer.cargo import Cargo
from memferry.transfer.job import Job
from memferry.transfer.open_file import OpenFile
from memferry.transfer.route import Precedence, Route

# Downloading this much, gaps and all, is quicker than launching a kernel that packs it.
WHOLE_EXTENT_BYTES = cython.declare(cython.size_t, 64 << 10)


def new_plan(stream: Any, blocking: bool) -> "Plan":
    plan = cython.declare(Plan, Plan.__new__(Plan))
    plan._stream, plan._blocking = stream, blocking
    plan._routes, plan.jobs = [], []
    return plan


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Plan:
    """Nothing is written until `run`."""

    may_leave_early: bool  # the results are used in stream order, so a small upload need only be queued
    jobs: list[Job]  # those left running
    progress: Callable[[int], object] | None  # told of further bytes moved, if the plan blocks
    _stream: Any
    _named: Stream
    _blocking: bool
    _routes: list[Route]
    _host_cargos: list[Cargo] | None  # between files and host arrays, by direction
    _host_copies: list[tuple[View, View]] | None
    _assignments: list[tuple[View, View]] | None

    def named_stream(self, device: Device | None) -> Stream | None:
        """The caller's `stream=`, which is taken to be on `device` unless it knows its own."""
        if self._named is None and self._stream is not None:
            own = isinstance(self._stream, Stream)
            self._named = (
                self._stream if own else discovery.device_for(device, self._stream).as_stream(self._stream)
            )
        return self._named

    def add(self, dst: View, src: View) -> int:
        """Plan a copy between two views of one shape and type."""
        if not src.nbytes:
            return 0
        if src.file is not None:
            return self._add_read(dst, src)
        if dst.file is not None:
            return self._add_write(dst, src)
        if (src.device is None) != (dst.device is None) and dst.overlaps(src):
            src = self.snapshot(src)
        if src.device is not None and dst.device is not None and _are_strangers(src.device, dst.device):
            origin, target = src.device.started(), dst.device.started()
            if origin.host_visible:
                src = self._as_host(src)
            elif target.host_visible:
                dst = self._as_host(dst)
            else:
                report_slow_path("a copy between GPUs that cannot reach each other goes through the host")
                self.named_stream(src.device if target.opaque else dst.device)  # another library's is CUDA's
                src = self._on_host(src)
        if dst.device is not None and not dst.dense:
            return self._add_scattered(dst, src)
        if src.device is not None and dst.device is None and not src.dense:
            self.named_stream(src.device)  # once the source is on the host, nothing says whose it is
            is_brief = self._blocking and src.high - src.low <= WHOLE_EXTENT_BYTES
            src = self._on_host(src) if is_brief else self.rearranged(src, src.dense_strides())
        elif src.device is not None and dst.device is not None:
            if src.swap_unit != dst.swap_unit:
                src = self._fetched(src)
            elif not src.is_laid_out_like(dst) or dst.overlaps(src):
                src = self.rearranged(src, dst.dense_strides())
        if src.device is None and dst.device is None:
            self._host_copies = self._host_copies or []
            self._host_copies.append((dst, src))
            return 0
        return self._add_dense(dst, src)

    def _add_read(self, dst: View, src: View) -> int:
        if dst.file is not None:
            raise ValueError("the other end of a file's transfer must be in memory")
        if dst.is_laid_out_like(src):
            return self._add_on_host(dst, src, UP) if dst.device is None else self._add_dense(dst, src)
        if dst.device is not None and cython.cast(Framework, dst.framework).can_assign:
            return self._add_packed(dst, src, src.strides)
        return self.add(dst, self._fetched(src))

    def _add_write(self, dst: View, src: View) -> int:
        if src.device is not None and not src.is_laid_out_like(dst):
            src = self.rearranged(src, dst.strides)
        if src.device is not None:
            return self._add_dense(dst, src)
        if src.swap_unit != dst.swap_unit or not src.is_laid_out_like(dst):
            src = self._packed_on_host(src, dst.strides, dst.dtype)
        return self._add_on_host(src, dst, DOWN)

    def _add_on_host(self, near: View, far: View, direction: Direction) -> int:
        if not near.fresh:
            self._wait_on_host(near, near)
        if self._host_cargos is None:
            self._host_cargos = [new_cargo(None, UP, True, None), new_cargo(None, DOWN, True, None)]
        cargo = cython.declare(Cargo, self._host_cargos[direction == DOWN])
        cargo.pairs.append((near, far))
        cargo.nbytes += near.nbytes
        return 0

    def _add_dense(self, dst: View, src: View) -> int:
        near = cython.declare(View, src if dst.device is None else dst)
        far = cython.declare(View, dst if dst.device is None else src)
        device = near.device
        pinned = cython.declare(cython.bint, False)
        if far.device is not None:
            peer = None if far.device is device else far.device.started()
            route = self._route(device, ACROSS, False, peer, None)
        elif far.file is not None:
            file = cython.declare(OpenFile, far.file)
            # Words that are swapped must be aligned in the ring, wherever they lie in the file.
            bypasses = file.direct_descriptor >= 0 and far.swap_unit == near.swap_unit
            route = self._route(device, DOWN if near is src else UP, True, None, file if bypasses else None)
        elif far.fresh and far.buffer.resource.memory_kind == HOST:
            route = self._route(device, DOWN if near is src else UP, True, None, None)
        else:
            region = device.started().locate(far.low)
            pinned = region.kind == PINNED
            reachable = pinned and far.high <= region.start + region.nbytes
            direct = reachable and far.swap_unit == near.swap_unit and far.is_laid_out_like(near)
            route = self._route(device, DOWN if near is src else UP, not direct, None, None)
        self._add_users(route.before, near)
        written = self._add_users(route.before, far)
        if pinned and not far.fresh:
            # Other libraries' copies to and from pinned memory run in stream order.
            route.before.add_stream(cython.cast(Framework, far.framework).current_stream(device))
            if near.fresh and near is dst:
                route.before.add_stream(cython.cast(Framework, near.framework).current_stream(device))
        # Only a new array that is filled from pageable memory has nothing to do with the caller's stream.
        if not (near.fresh and near is dst and far.device is None and not pinned):
            route.before.add_stream(self.named_stream(device))
        route.host_waits |= far is src and (written or pinned)
        route.cargo.pairs.append((near, far))
        route.cargo.nbytes += near.nbytes
        return 0

    def _route(
        self,
        device: Device,
        direction: Direction,
        staged: bool,
        peer: Backend | None,
        direct_file: OpenFile | None,
    ) -> Route:
        route = cython.declare(Route)
        for route in self._routes:
            cargo = route.cargo
            if (
                cargo.device is device
                and cargo.direction == direction
                and cargo.staged == staged
                and cargo._peer is peer
                and cargo.direct_file is direct_file
            ):
                return route
        route = Route.__new__(Route)
        route.cargo = new_cargo(device, direction, staged, peer)
        route.cargo.direct_file, route.cargo.progress = direct_file, self.progress
        route.before = new_precedence()
        self._routes.append(route)
        return route

    def _add_users(self, before: Precedence, view: View) -> bool:
        """A caller who names a stream vouches for the users that we could not keep track of."""
        return before.add_users_of(view, self._stream is None)

    def _users_of(self, view: View) -> Precedence:
        before = new_precedence()
        self._add_users(before, view)
        before.add_stream(self.named_stream(view.device))
        return before

    def _as_host(self, view: View) -> View:
        """A CPU device's array as host memory, once it is ready."""
        before = new_precedence()
        self._add_users(before, view)
        before.wait()
        host = view.part(view.address, view.shape, view.strides, view.dtype)
        host.device = host.stream = None
        return host

    def snapshot(self, src: View) -> View:
        """A copy of a source whose memory the plan will write."""
        if src.device is None:
            return self._packed_on_host(src, src.dense_strides(), src.dtype)
        return self.rearranged(src, src.dense_strides())

    def _packed_on_host(self, src: View, strides: tuple[int, ...], dtype: Any) -> View:
        packed = lookup.own_arrays.allocate_host(src.shape, strides, dtype, current(None, HOST))
        self._copy_on_host(packed, src)
        return packed

    def rearranged(self, src: View, strides: tuple[int, ...]) -> View:
        """A copy of a device array: dense with these strides, or on the host."""
        framework = cython.declare(Framework, src.framework)
        if not framework.can_assign:
            return self._fetched(src)
        self._users_of(src).impose_on(src.stream)
        packed = framework.allocate(src.shape, strides, src.dtype, src.stream)
        framework.assign(packed.owner, src.owner)
        return packed

    def _fetched(self, src: View) -> View:
        report_slow_path("an array of neither PyTorch nor CuPy is rearranged through the host, blocking")
        return self._on_host(src)

    def _on_host(self, src: View) -> View:
        extent = src.part(src.low, (src.high - src.low,), None, BYTE)
        landed = lookup.own_arrays.allocate_host(extent.shape, extent.strides, BYTE, current(None, HOST))
        plan = new_plan(self._stream, True)
        plan._named = self._named
        plan.add(landed, extent)
        plan.run()
        return landed.part(landed.address + (src.address - src.low), src.shape, src.strides, src.dtype)

    def _add_scattered(self, dst: View, src: View) -> int:
        """Plan a copy into a device array that has gaps."""
        if cython.cast(Framework, dst.framework).can_assign:
            return self._add_packed(dst, src, dst.dense_strides())
        report_slow_path("a device array with gaps, of neither PyTorch nor CuPy, is filled one run at a time")
        if src.device is not None:
            src = self._fetched(src)
        axes = outermost_first(dst.strides)
        inner: list[int] = []
        while axes and dst.strides[axes[-1]] == dst.itemsize * math.prod([dst.shape[axis] for axis in inner]):
            inner.insert(0, axes.pop())
        shape = tuple([dst.shape[axis] for axis in inner])
        for index in np.ndindex(*[dst.shape[axis] for axis in axes]):
            self._add_dense(_run_of(dst, shape, inner, axes, index), _run_of(src, shape, inner, axes, index))
        return 0

    def _add_packed(self, dst: View, src: View, strides: tuple[int, ...]) -> int:
        """Plan a copy into a dense array with these strides, which a kernel then spreads over `dst`."""
        packed = cython.cast(Framework, dst.framework).allocate(dst.shape, strides, dst.dtype, dst.stream)
        packed.fresh = False
        self._assignments = self._assignments or []
        self._assignments.append((dst, packed))
        return self.add(packed, src)

    def run(self) -> int:
        cargo = cython.declare(Cargo)
        for cargo in self._host_cargos or ():
            if cargo.nbytes:
                cargo.progress = self.progress
                run_on_host(cargo)
        for dst, src in self._host_copies or ():
            self._copy_on_host(dst, src)
        for route in self._routes:
            self._start(route)
        for dst, packed in self._assignments or ():
            self._assign(dst, packed)
        return 0

    def _start(self, route: Route) -> int:
        cargo = route.cargo
        if route.finishes_on_cpu(self._blocking):
            return 0
        named = self.named_stream(cargo.device)
        leaves_early = self._blocking and self.may_leave_early and cargo.direction == UP and cargo.staged
        # The one stream that the job runs on must be the one that every result is used on.
        leaves_early = leaves_early and len(route.before.streams) == 1
        if leaves_early and route.put(named):
            return 0
        job = route.make_job(named, self._blocking)
        try:
            if not self._blocking:
                job.drive(NUDGED if cargo.staged else FLUSHED)
                if named is not None:
                    job.mark_end()
                    job.join(named)
                if job.finishes_at_once():
                    conductor.let_go(job)
                else:
                    job.mark_end()
                    conductor.adopt(job)
                self.jobs.append(job)
            elif leaves_early and job.free_stream is job.held_stream and cargo.nbytes <= SMALL_BYTES:
                job.drive(RETIRED)
            else:
                job.drive(FINISHED)
                cargo.report(cargo.nbytes)
        except BaseException:
            if job.callbacks is None and not job.is_finished():
                job.cancel()
                conductor.adopt(job)
            raise
        return 0

    def _wait_on_host(self, dst: View, src: View) -> int:
        before = new_precedence()
        for view in (dst, src):
            before.add_users_of(view, False)
            before.add_stream(_stream_of_pinned(view))
        # As for an upload, a new array that is filled from pageable memory does not concern the stream.
        if before.streams or not dst.fresh:
            before.add_stream(self.named_stream(None))
        return before.wait()

    def _copy_on_host(self, dst: View, src: View) -> int:
        self._wait_on_host(dst, src)
        target, source = dst.as_numpy(), src.as_numpy()
        if dst.fresh and dst.dtype.names:  # or the gaps between fields would keep what the pool held before
            target, source = target.view(f"V{dst.itemsize}"), source.view(f"V{dst.itemsize}")
        np.copyto(target, source)
        return 0

    def _assign(self, dst: View, packed: View) -> int:
        """Spread a filled, dense array over `dst`, and follow that with an empty job that marks the end."""
        before = self._users_of(dst)
        before.add_users_of(packed, False)
        before.impose_on(dst.stream)
        cython.cast(Framework, dst.framework).assign(dst.owner, packed.owner)
        route = cython.declare(Route, Route.__new__(Route))
        route.cargo = new_cargo(dst.device, ACROSS, False, None)
        route.cargo.pairs += [(dst, None), (packed, None)]
        route.before = new_precedence()
        route.before.add_stream(dst.stream)
        return self._start(route)


def _are_strangers(first: Device, second: Device) -> bool:
    """Whether neither can copy from the other's memory."""
    return first is not second and (first.kind != second.kind or first.started().opaque)


def _run_of(
    view: View, shape: tuple[int, ...], inner: list[int], outer: list[int], index: tuple[int, ...]
) -> View:
    offset = sum([at * view.strides[axis] for at, axis in zip(index, outer, strict=True)])
    return view.part(view.address + offset, shape, tuple([view.strides[axis] for axis in inner]), view.dtype)


def _stream_of_pinned(view: View) -> Stream | None:
    """The stream on which a library may still be copying to or from a pinned array."""
    for device in started_devices():
        if not view.fresh and cython.cast(Device, device).started().locate(view.low).kind == PINNED:
            return cython.cast(Framework, view.framework).current_stream(device)
    return None
