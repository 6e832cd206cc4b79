"""What every resource offers its users, and how one is written in Python."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.cpython.object import PyObject
from cython.cimports.memferry.backends.base import (
    AT_CAP,
    DEVICE,
    HOST,
    NO_MEMORY,
    OK,
    PINNED,
    RAISED,
    MemoryKind,
    StreamRef,
)
from cython.cimports.memferry.memory.allocator import Block, Tally
from cython.cimports.memferry.memory.buffer import release_postponed
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import release_gil, restore_gil

from memferry.backends import discovery
from memferry.backends.device import Device, Stream
from memferry.errors import OutOfMemory
from memferry.memory import hooks
from memferry.memory.allocator import Allocator
from memferry.memory.buffer import Buffer
from memferry.memory.stats import Stats
from memferry.sizes import LARGEST, Size, format_size, parse_size
from memferry.system.limits import memory_bytes

KIND_NAMES = {HOST: "host", PINNED: "pinned", DEVICE: "device"}
LARGEST_BYTES = cython.declare(cython.size_t, LARGEST)

# Filled in by the layers above.
before_trim: list[Callable[[], object]] = []
foreign_caches: list[Callable[[], object]] = []
shortage_notes: list[Callable[[Device], object]] = []

trimmable: weakref.WeakValueDictionary[int, Resource] = weakref.WeakValueDictionary()
# A shortage elsewhere leaves these alone, as their memory might not be had again.
indispensable: weakref.WeakSet[Resource] = weakref.WeakSet()


def all_resources() -> list[Resource]:
    """Unlike iterating, `valuerefs` is safe while another thread makes a resource."""
    return [resource for reference in trimmable.valuerefs() if (resource := reference()) is not None]


def trim() -> int:
    """Make every resource give its idle memory back. Returns the bytes that were released."""
    _drop_finished()
    return sum(resource.trim() for resource in all_resources())


def _drop_finished() -> None:
    for step in before_trim:
        step()
    release_postponed()


def kind_named(name: str) -> int:
    for kind, known in KIND_NAMES.items():
        if known == name:
            return kind
    raise ValueError(f"kind must be 'device', 'pinned' or 'host', not {name!r}")


@cython.no_gc_clear
@cython.cclass
class Resource(Allocator):
    """A source of device, pinned or host memory. Threads may share it.

    To write one in Python, subclass this, call its `__init__` and define `acquire` and `release`.
    """

    upstream: Resource
    placed: bool
    _calls_hooks: bool

    def __init__(self, upstream: Resource | None = None, *, device: Any = None, kind: str = "device") -> None:
        """With an `upstream`, the device and the kind are that resource's."""
        self._calls_hooks = True
        if upstream is not None:
            self.wrap(upstream)
        else:
            self.place(None if kind == "host" else discovery.device(device), kind_named(kind))
        self.pads = self.reclaims = False

    def acquire(self, nbytes: int, stream: Stream | None) -> Buffer | int:
        """For subclasses: `nbytes` for use on `stream`, as another resource's buffer or as an address.

        Raise `MemoryError`, or return 0, if there is none.
        """
        if self.upstream is None:
            raise NotImplementedError(f"{type(self).__name__} has no upstream, so it must define acquire()")
        return self.upstream.allocate(nbytes, stream)

    def release(self, ptr: int, nbytes: int, stream: Stream | None) -> None:
        """For subclasses: take back memory that work queued on `stream` may still be using.

        A buffer that `acquire` returned is closed afterwards.
        """

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        with cython.gil:
            return self._take_in_python(block, stream)

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        # NumPy frees its temporaries while an exception is on its way up.
        pending = cython.declare(cython.pointer[PyObject][3])
        with cython.gil:
            native.PyErr_Fetch(pending, pending + 1, pending + 2)
            self._give_in_python(block, stream)
            native.PyErr_Restore(pending[0], pending[1], pending[2])

    def _take_in_python(self, block: cython.pointer, stream: cython.pointer) -> int:
        try:
            memory = self.acquire(block.nbytes, self.device.stream_of(stream) if stream else None)
            if isinstance(memory, Buffer):
                inner = cython.cast(Buffer, memory)
                elsewhere = inner.resource.kind != self.kind or inner.resource.device is not self.device
                if inner.block.nbytes < block.nbytes or elsewhere:
                    raise ValueError(f"{block.nbytes:,} bytes were wanted for {self!r}, not {inner!r}")
                block.address = inner.address()
            else:
                block.address = operator.index(memory or 0)
                # A CPU device copies only within memory that it has been told of.
                is_cpu = self.backend is not None and self.backend.host_visible
                memory = bool(is_cpu and block.address and self.backend.locate(block.address).kind == HOST)
                if memory:
                    self.backend.pin(block.address, block.nbytes)
        except MemoryError:
            return NO_MEMORY
        except BaseException as error:
            hooks.keep(error)
            return RAISED
        if not block.address:
            return NO_MEMORY
        block.token = cython.cast(cython.p_void, memory)
        native.keep_object(block.token)
        self.count_direct(block.nbytes, True)
        return OK

    def _give_in_python(self, block: cython.pointer, stream: cython.pointer) -> None:
        memory = cython.cast(object, block.token)
        native.drop_object(block.token)
        self.count_direct(block.nbytes, False)
        last_user = cython.declare(Stream, self.device.stream_of(stream) if stream else None)
        if isinstance(memory, Buffer):
            cython.cast(Buffer, memory).block.untracked |= block.untracked
            if stream:
                cython.cast(Buffer, memory).used_on(last_user)
        elif block.untracked:
            gil = release_gil()
            self.await_users(block, stream)
            restore_gil(gil)
        if memory is True:
            self.backend.unpin(block.address)
        try:
            self.release(block.address, block.nbytes, last_user)
        finally:
            if isinstance(memory, Buffer):
                memory.close()

    def wrap(self, upstream: Resource) -> int:
        require_resource(upstream, "upstream")
        if self.upstream is not None:
            raise TypeError("a resource cannot be initialised twice")
        cython.cast(Resource, upstream).check_placed()
        self.upstream = upstream
        self.place(self.upstream.device, self.upstream.memory_kind)
        self.pads, self.reclaims = self.upstream.pads, self.upstream.reclaims
        return 0

    def place(self, device: Device | None, kind: MemoryKind) -> int:
        if type(self).allocate is not Resource.allocate:
            raise TypeError("transfers and pools would bypass your allocate(): define acquire() instead")
        if type(self).acquire is not Resource.acquire and not self._calls_hooks:
            raise TypeError(
                "a built-in resource never calls acquire(): subclass Resource, and wrap the built-in one"
            )
        self.memory_kind = kind
        self.pads = True
        if device is not None:
            self.device = device
            self.backend = device.started()
        self.placed = True
        trimmable[id(self)] = self
        return 0

    def check_placed(self) -> int:
        if not self.placed:
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__")
        return 0

    def __repr__(self) -> str:
        where = "" if self.device is None else f" for {self.device}"
        return f"<{type(self).__name__} of {self.kind} memory{where}>"

    @property
    def kind(self) -> str:
        """One of "device", "pinned" and "host"."""
        return KIND_NAMES[self.memory_kind]

    def allocate(self, nbytes: Size, stream: Any = None) -> Buffer:
        """A buffer of undefined content, aligned to 256 bytes unless a Python resource gives otherwise.

        Device memory may be used by later work on `stream` (by default, the device's default stream).
        Pinned and host memory may be used at once. Raises `OutOfMemory` if, with everything idle
        reclaimed, there is no room.
        """
        size = self.size_of(nbytes)
        if self.memory_kind == DEVICE:
            return self.new_buffer(size, self.device.as_stream(stream))
        if stream is None or self.memory_kind == HOST:
            return self.new_buffer(size, None)
        return self.new_buffer(size, self.device.as_stream(stream))

    def stats(self) -> Stats:
        """The resource's numbers now."""
        native.lock(cython.address(self.mutex))
        tally = cython.declare(Tally, self.tally)
        native.unlock(cython.address(self.mutex))
        return Stats(**cython.cast(dict, tally))

    def trim(self) -> int:
        """Give idle memory back. Returns the bytes that were released."""
        return 0 if self.upstream is None else self.upstream.trim()

    def size_of(self, size: Any) -> int:
        """Bytes, from an int or text. A percentage is of the device's, or of the process's, memory."""
        if type(size) is int and 0 <= size <= LARGEST:
            return size
        whole_bytes = 0
        if isinstance(size, str):
            whole_bytes = self.backend.total_bytes if self.memory_kind == DEVICE else memory_bytes()
        return min(parse_size(size, whole_bytes), LARGEST)

    def new_buffer(self, nbytes: int, stream: Any) -> Buffer:
        buffer = cython.declare(Buffer, Buffer.__new__(Buffer))
        order = cython.declare(cython.pointer[StreamRef], cython.NULL)
        self.check_placed()
        if stream is not None and stream.ref.handle:
            stream.refuse_capture()
        release_postponed()
        if self.memory_kind == DEVICE:
            order = cython.address(stream.ref)
        block = cython.declare(Block, Block(0, nbytes, cython.NULL, False))
        if nbytes:
            status = self.take(cython.address(block), order)
            if status:
                self._retry(cython.address(block), order, status)
        buffer.resource = self
        buffer.block = block
        if order:
            buffer.stream = stream
            if not order.durable:
                buffer.block.untracked = True
                buffer.stream = stream.lasting()
        return buffer

    def reclaim(self, status: int) -> int:
        """Release the idle memory that could cure a shortage."""
        if status == NO_MEMORY:
            _drop_finished()
            for resource in all_resources():
                if resource not in indispensable:
                    resource.trim()
            for empty_cache in foreign_caches if self.memory_kind == DEVICE else ():
                empty_cache()
            return 0
        # Only the pools that count against the same cap can help.
        _drop_finished()
        ours = set(stack_of(self))
        for resource in all_resources():
            if resource not in ours and ours.intersection(stack_of(resource)):
                resource.trim()
        return 0

    def _retry(self, block: cython.pointer, stream: cython.pointer, status: int) -> int:
        if status in (NO_MEMORY, AT_CAP) and block.nbytes < LARGEST_BYTES and not self.reclaims:
            self.reclaim(status)
            status = self.take(block, stream)
        if status in (NO_MEMORY, AT_CAP):
            raise OutOfMemory(self._describe_shortage(block.nbytes, status == AT_CAP))
        if status == RAISED:
            raise hooks.take_kept()
        return OK if status == OK else self.backend.check(status, "allocate")

    def _describe_shortage(self, nbytes: int, at_cap: bool) -> str:
        stats = self.stats()
        caps = [getattr(resource, "max_bytes", None) for resource in stack_of(self)]
        cap_bytes = min([cap for cap in caps if cap is not None], default=None)
        if at_cap and cap_bytes is not None:
            limit = f"its cap is {format_size(cap_bytes)}. Close some buffers or raise max_bytes"
        elif self.memory_kind == DEVICE and 0 < self.backend.largest_bytes < nbytes:
            limit = f"the device's largest allocation is {self.backend.largest_bytes:,} bytes. Split the data"
        elif self.memory_kind == DEVICE:
            free, total = format_size(self.device.free_bytes), format_size(self.device.total_bytes)
            limit = f"the device has {free} free of {total}. Close some buffers"
        elif self.memory_kind == PINNED:
            allowed = format_size(memory_bytes())
            limit = f"the system refuses to pin more of the process's {allowed}. Close some buffers"
        else:
            limit = f"the process may use {format_size(memory_bytes())}. Close some buffers"
        if not at_cap and cap_bytes is not None:
            limit = f"its cap is {format_size(cap_bytes)} and {limit}"
        used, reserved = format_size(stats.used_bytes), format_size(stats.reserved_bytes)
        notes = notes_on_shortage(self.device) if self.memory_kind == DEVICE else ""
        return (
            f"out of memory in {repr(self)[1:-1]}: {nbytes:,} bytes ({format_size(nbytes)}) wanted, "
            f"{used} used by {stats.live_buffers:,} buffers, {reserved} reserved, "
            f"largest gap {format_size(stats.largest_gap_bytes)}; {limit}.{notes}"
        )


def require_resource(value: Any, name: str = "resource") -> None:
    if not isinstance(value, Resource):
        raise TypeError(f"{name} must be a memferry resource, not {type(value).__name__}")


def notes_on_shortage(device: Device) -> str:
    """The lines that end the message of a device's `OutOfMemory`."""
    return "".join([f"\n{note(device)}" for note in shortage_notes])


def stack_of(resource: Resource | None) -> list[Resource]:
    """A resource and those beneath it."""
    return [] if resource is None else [resource, *stack_of(resource.upstream)]
