"""Devices, streams and events as users see them. All three may be shared among threads."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.ref import Py_REFCNT
from cython.cimports.libc.stdint import uint32_t, uintptr_t
from cython.cimports.memferry.backends.base import CAPTURING, NOT_READY, OK, StreamRef
from cython.cimports.memferry.system.threads import PATIENCE_NS, back_off, now_ns

from memferry.backends.base import Backend
from memferry.errors import DeviceError

LEGACY_HANDLE = cython.declare(uintptr_t, 1)
PER_THREAD_HANDLE = cython.declare(uintptr_t, 2)
FIRST_COMPANIONS, MOST_COMPANIONS = 12, 64

_starting = threading.Lock()
_own_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


@cython.no_gc
@cython.cclass
class Device:
    """A GPU or a CPU device, from `mf.device` or `mf.devices`. Its driver context starts on first use."""

    name: str
    kind: str
    index: int
    model: str
    _backend: Backend
    _default_stream: Stream
    _companions: dict[object, Stream]

    def __init__(self, kind: str, index: int, model: str, start: Callable[[], Backend]) -> None:
        self.name = f"{kind}:{index}"
        self.kind = kind
        self.index = index
        self.model = model
        self._start = start
        self._companions = {}

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.modules["memferry"].device, (self.name,)

    def __str__(self) -> str:
        return self.name

    @property
    def total_bytes(self) -> int:
        """The size of the device's memory."""
        return self.started().total_bytes

    @property
    def free_bytes(self) -> int:
        """The device memory that no library or process holds."""
        backend = self.started()
        nbytes = cython.declare(cython.size_t, 0)
        backend.check(backend.measure_free(cython.address(nbytes)), "measure free memory")
        return nbytes

    @property
    def integrated(self) -> bool:
        """Whether this is a Vulkan device whose memory is taken from the CPU's."""
        return self.started().integrated

    @property
    def default_stream(self) -> Stream:
        """The stream that is used when none is named. On CUDA, the legacy default stream."""
        return self.default()

    def stream(self) -> Stream:
        """A new stream, which does not synchronise with the default one."""
        backend = self.started()
        handle = cython.declare(uintptr_t, 0)
        with cython.nogil:
            status = backend.create_stream(cython.address(handle))
        backend.check(status, "create a stream")
        stream = self.borrow(handle, None, True)
        stream._owned = True
        _own_streams[handle] = stream
        return stream

    def synchronize(self) -> None:
        """Block until all work queued on the device has run. A `Transfer` has its own `wait`."""
        self.behind_everything().synchronize()

    def behind_everything(self) -> Stream:
        backend = self.started()
        stream = self.companion("everything")
        backend.check(backend.wait_device(stream.ref.handle, backend), "synchronise")
        return stream

    def started(self) -> Backend:
        if self._backend is None:
            with _starting:
                if self._backend is None:
                    self._backend = self._start()
            if self._backend is None:
                raise TypeError("get a device from mf.device()")
        return self._backend

    def default(self) -> Stream:
        if self._default_stream is None:
            stream = cython.declare(Stream, Stream.__new__(Stream))
            stream._attach(self, 0, None, True)
            self._default_stream = stream
        return self._default_stream

    def borrow(self, handle: int, keeper: object, durable: bool) -> Stream:
        """Wrap a stream of this device. It is `durable` if the handle is valid while `keeper` lives."""
        if handle <= LEGACY_HANDLE:
            return self.default()
        if not durable and (own := _own_streams.get(handle)) is not None and own.device is self:
            return own
        stream = cython.declare(Stream, Stream.__new__(Stream))
        # The per-thread handle means another stream in each thread.
        stream._attach(self, handle, keeper, durable and handle != PER_THREAD_HANDLE)
        return stream

    def stream_of(self, ref: cython.pointer) -> Stream:
        """The object for a stream that compiled code passed on."""
        return cython.cast(Stream, ref.owner) if ref.owner else self.borrow(ref.handle, None, ref.durable)

    def companion(self, purpose: object) -> Stream:
        """A side stream that is the same from call to call, while `purpose` stays in use."""
        stream = self._companions.pop(purpose, None) or self._spare_stream()
        self._companions[purpose] = stream
        return stream

    def _spare_stream(self) -> Stream:
        """Creating a stream can wait for the whole device, so some are made early and idle ones reused."""
        if not self._companions:
            self._companions.update([(object(), self.stream()) for _ in range(FIRST_COMPANIONS)])
        stream = cython.declare(Stream)
        for purpose in list(self._companions):
            stream = self._companions.get(purpose)
            # The table and this variable account for two references.
            if stream is not None and Py_REFCNT(stream) == 2 and stream.done():
                del self._companions[purpose]
                return stream
        if len(self._companions) >= MOST_COMPANIONS:
            del self._companions[next(iter(self._companions))]
        return self.stream()

    def as_stream(self, stream: Any) -> Stream:
        """The stream of this device that a `stream=` argument means."""
        if stream is None:
            return self.default()
        if isinstance(stream, Stream):
            if cython.cast(Stream, stream).device is not self:
                raise DeviceError(f"the stream belongs to {stream.device}, not to {self}")
            return stream
        handle = foreign_handle(stream)
        return self.borrow(handle, stream, _outlives_calls(stream, handle))


def foreign_handle(stream: Any) -> Any:
    """Raises unless it is another library's stream."""
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream
    raise TypeError(f"a stream is memferry's, PyTorch's, CuPy's or has __cuda_stream__, not {stream!r}")


def backend_of(device: Device) -> Any:
    """The back end, for interpreted modules that know its kind. This starts the device."""
    return cython.cast(Device, device).started()


def _outlives_calls(stream: Any, handle: int) -> bool:
    """Whether holding a foreign stream object keeps its handle valid. Most can be closed under us."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(stream, torch.cuda.Stream):
        return bool(stream.stream_id != handle)  # PyTorch gives an external stream its handle as id
    wraps_another = getattr(stream, "_foreign_stream_ref", None) is not None
    return cupy is not None and type(stream) is cupy.cuda.Stream and not wraps_another


@cython.no_gc
@cython.cclass
class Stream:
    """An ordered queue of work on a device. Make one with `device.stream()`."""

    device: Device
    backend: Backend
    ref: StreamRef
    _owned: bool

    def __init__(self) -> None:
        raise TypeError("make a stream with mf.device().stream()")

    def _attach(self, device: Device, handle: int, keeper: object, durable: bool) -> int:
        self.device = device
        self.backend = device.started()
        self._keeper = keeper
        self.ref = StreamRef(handle, 0, durable, cython.cast(cython.p_void, self))
        if handle:
            self.refuse_capture()  # even asking for its id would break the capture
        status = self.backend.identify_stream(handle, cython.address(self.ref.id))
        return self.backend.check(status, "use this stream")

    def __dealloc__(self) -> None:
        if self._owned:
            self.backend.destroy_stream(self.ref.handle)

    def __repr__(self) -> str:
        return f"<Stream {self.ref.id} on {self.device}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.device is other.device and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.ref.id)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device.kind != "cuda":
            raise DeviceError(f"a stream of {self.device} is not a CUDA stream")
        return 0, self.ref.handle

    @property
    def handle(self) -> int:
        """The driver's handle, valid while this object lives."""
        return self.ref.handle

    @property
    def id(self) -> int:
        """A number that, unlike the handle, is never given to another stream."""
        return self.ref.id

    def done(self) -> bool:
        """Whether all work queued so far has run."""
        self.refuse_capture()
        return _is_done(self.backend, self.backend.query_stream(self.ref.handle))

    def synchronize(self) -> None:
        """Block until all work queued so far has run."""
        if not self.done():
            self.record().synchronize()

    def record(self) -> Event:
        """An event that completes when the work queued so far has run."""
        event = cython.declare(Event, Event.__new__(Event))
        event.device = self.device
        event.backend = self.backend
        status = self.backend.create_event(cython.address(event.handle))
        self.backend.check(status or self.backend.record(event.handle, self.ref.handle), "record an event")
        return event

    def wait(self, other: Any) -> None:
        """Hold later work on this stream behind an event, or behind what another stream holds now.

        The caller does not block, unless `other` is on another kind of device.
        """
        if not isinstance(other, Event):
            self.follow(other if isinstance(other, Stream) else self.device.as_stream(other))
        elif other.device.kind != self.device.kind:
            other.synchronize()
        else:
            status = self.backend.wait_event(self.ref.handle, cython.cast(Event, other).handle)
            self.backend.check(status, "wait for an event")

    def _wait_for_flag(self, address: int) -> None:
        flag = cython.cast(cython.pointer[uint32_t], cython.cast(uintptr_t, address))
        self.backend.check(self.backend.wait_flag(self.ref.handle, flag, 1), "pause a stream")

    def follow(self, earlier: Stream) -> int:
        if earlier.device.kind != self.device.kind:
            earlier.synchronize()
        elif earlier.ref.id != self.ref.id or earlier.device is not self.device:
            status = self.backend.order(self.ref.handle, earlier.backend, earlier.ref.handle)
            self.backend.check(status, "order two streams")
        return 0

    def lasting(self) -> Stream:
        """A stream that may be kept for later, and that is behind what this one holds now."""
        if self.ref.durable:
            return self
        stand_in = self.device.companion(("stand-in", self.ref.id))
        stand_in.follow(self)
        return stand_in

    def refuse_capture(self) -> int:
        if self.backend.is_capturing(self.ref.handle):
            self.backend.check(CAPTURING, "use this stream")
        return 0


@cython.no_gc
@cython.cclass
class Event:
    """A point in a stream, from `stream.record()`."""

    device: Device
    backend: Backend
    handle: int

    def __init__(self) -> None:
        raise TypeError("make an event with stream.record()")

    def __dealloc__(self) -> None:
        if self.handle:
            self.backend.destroy_event(self.handle)

    def done(self) -> bool:
        """Whether the stream has passed this point."""
        return _is_done(self.backend, self.backend.query_event(self.handle))

    def synchronize(self) -> None:
        """Block until the stream has passed this point."""
        status = self.backend.query_event(self.handle)  # with the GIL: getting it back can take far longer
        while status == NOT_READY:
            PyErr_CheckSignals()
            with cython.nogil:
                status = await_event(self.backend, self.handle)
        self.backend.check(status, "wait for an event")


def await_event(backend: Backend, event: int) -> int:
    """Poll for a while: the driver's own wait cannot be interrupted."""
    started_ns = now_ns()
    status = backend.query_event(event)
    while status == NOT_READY and now_ns() - started_ns < PATIENCE_NS:
        back_off(started_ns)
        status = backend.query_event(event)
    return status


def _is_done(backend: Backend, status: int) -> bool:
    if status != NOT_READY:
        backend.check(status, "query the device")
    return status == OK


def _renew_lock() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
