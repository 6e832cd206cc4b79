"""Running a sequence of allocations and frees against a resource, with no Python between the steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cython
import numpy as np
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.backends.base import AT_CAP, DEVICE, NO_MEMORY, OK, StreamRef
from cython.cimports.memferry.backends.device import Stream
from cython.cimports.memferry.memory.allocator import ALIGNMENT, Block
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import now_ns
from cython.cimports.memferry.traces.replay import MOST_STREAMS, Slot, Step

from memferry.backends.cpu import CpuBackend
from memferry.backends.device import Device
from memferry.memory.resource import Resource, kind_named
from memferry.memory.sources import Source
from memferry.sizes import LARGEST, Size
from memferry.traces.pairing import UNPAIRED, partners

# No process can map an address from here on, so a stray access faults.
FIRST_ADDRESS = cython.declare(cython.size_t, 1 << 62)

# A CPU device of its own, of boundless size, so that no pool's choices depend on this machine's memory.
_VIRTUAL_DEVICE = Device("virtual", 0, "CPU", partial(CpuBackend, -2, LARGEST, None))


@cython.no_gc_clear
@cython.cclass
class VirtualMemory(Source):
    """Made-up addresses, for at most `capacity_bytes` at a time. Never read or write its buffers."""

    capacity_bytes: int
    _held_bytes: int
    _issued_bytes: int

    def __init__(self, capacity_bytes: Size | None = None, kind: str = "device") -> None:
        self.place(None if kind == "host" else _VIRTUAL_DEVICE, kind_named(kind))
        self.capacity_bytes = LARGEST if capacity_bytes is None else self.size_of(capacity_bytes)

    def obtain(self, block: cython.pointer, stream: cython.pointer) -> int:
        if native.add64(cython.address(self._held_bytes), block.nbytes) > self.capacity_bytes:
            self.surrender(block, stream)
            return NO_MEMORY
        span = native.round_up(block.nbytes, ALIGNMENT)
        block.address = FIRST_ADDRESS + native.add64(cython.address(self._issued_bytes), span) - span
        return OK

    def surrender(self, block: cython.pointer, stream: cython.pointer) -> None:
        native.add64(cython.address(self._held_bytes), -block.nbytes)


@cython.no_gc
@cython.cclass
class Script:
    """Allocations and frees, ready to be played any number of times. `peak_bytes` is the most in use."""

    peak_bytes: int
    steps: cython.pointer
    length: int
    slot_count: int
    stream_ids: list[int]

    def __init__(self) -> None:
        raise TypeError("make a script with Script.from_events()")

    def __dealloc__(self) -> None:
        free(self.steps)

    def __len__(self) -> int:
        return self.length

    @staticmethod
    def from_events(is_free: Any, addresses: Any, sizes: Any, streams: Any) -> "Script":
        """From four arrays with an entry for each event. Stream 0 is the default stream.

        Empty blocks, and frees of blocks that were never allocated, are left out.
        """
        is_free, addresses = np.asarray(is_free, bool), np.asarray(addresses)
        sizes, streams = np.asarray(sizes), np.asarray(streams)
        if is_free.ndim != 1 or not is_free.shape == addresses.shape == sizes.shape == streams.shape:
            raise ValueError("is_free, addresses, sizes and streams must be flat arrays of one length")
        if np.any((sizes < 0) | (sizes > LARGEST)):
            raise ValueError(f"sizes must be from 0 to {LARGEST:,}")
        partner = partners(is_free, addresses)
        origin = np.where(is_free, partner, np.arange(len(partner)))
        kept = (origin != UNPAIRED) & (sizes[origin] > 0)
        stream_ids, stream_numbers = np.unique(streams[kept], return_inverse=True)
        script = cython.declare(Script, Script.__new__(Script))
        script.stream_ids = stream_ids[:MOST_STREAMS].tolist()
        changes = sizes[origin].astype(np.int64) * np.where(is_free, -1, 1)
        script._fill(changes[kept], (np.cumsum(kept) - 1)[origin[kept]], stream_numbers % MOST_STREAMS)
        return script

    @cython.locals(changes="Py_ssize_t[:]", origins="Py_ssize_t[:]", streams="Py_ssize_t[:]")
    def _fill(self, changes: Any, origins: Any, streams: Any) -> None:
        """Slots are reused, so that playing touches little memory beside the resource's own."""
        used_bytes = cython.declare(cython.size_t, 0)
        vacant = []
        self.steps = cython.cast(cython.pointer[Step], calloc(len(changes) + 1, cython.sizeof(Step)))
        if not self.steps:
            raise MemoryError
        self.length = len(changes)
        for index in range(self.length):
            step = cython.address(self.steps[index])
            step.stream = streams[index]
            used_bytes += changes[index]
            if changes[index] < 0:
                step.slot = self.steps[origins[index]].slot
                vacant.append(step.slot)
                continue
            if not vacant:
                vacant.append(self.slot_count)
                self.slot_count += 1
            step.nbytes, step.slot = changes[index], vacant.pop()
            self.peak_bytes = max(self.peak_bytes, used_bytes)


@dataclass(frozen=True)
class Outcome:
    """How playing went. Unless it `completed`, the step after the first `steps` found no room."""

    seconds: float
    completed: bool
    steps: int


@cython.locals(script=Script, resource=Resource)
def play(script: Script, resource: Resource) -> Outcome:
    """Time a script on any resource, and then free the blocks that are left.

    Each of the script's streams, up to 64, becomes a stream of the resource's device. A request that finds
    no room is tried once more after `resource.trim()`.
    """
    if script is None or resource is None:
        raise TypeError("play() takes a script and a resource")
    resource.check_placed()
    refs = cython.declare(cython.pointer[StreamRef][MOST_STREAMS])
    streams = []
    for index, stream_id in enumerate(script.stream_ids):
        refs[index] = cython.NULL
        if resource.memory_kind == DEVICE:
            streams.append(resource.device.stream() if stream_id else resource.device.default_stream)
            refs[index] = cython.address(cython.cast(Stream, streams[index]).ref)
    slots = cython.cast(cython.pointer[Slot], calloc(script.slot_count + 1, cython.sizeof(Slot)))
    if not slots:
        raise MemoryError
    try:
        started_ns = now_ns()
        steps = _run(script, resource, slots, refs)
        return Outcome((now_ns() - started_ns) / 1e9, steps == script.length, steps)
    finally:
        for slot in range(script.slot_count):
            if slots[slot].block.address:
                resource.give(cython.address(slots[slot].block), slots[slot].stream)
        free(slots)


def _run(script: Script, resource: Resource, slots: cython.pointer, streams: cython.pointer) -> int:
    for index in range(script.length):
        if index % 4096 == 0:
            PyErr_CheckSignals()
        step = cython.address(script.steps[index])
        slot = cython.address(slots[step.slot])
        slot.stream = streams[step.stream]
        if step.nbytes:
            slot.block = Block(0, step.nbytes, cython.NULL, False)
            status = resource.take(cython.address(slot.block), slot.stream)
            if status and not _take_again(resource, slot, status):
                return index
        else:
            resource.give(cython.address(slot.block), slot.stream)
            slot.block.address = 0
    return script.length


def _take_again(resource: Resource, slot: cython.pointer, status: int) -> bool:
    """Unlike `allocate`, this leaves the process's other pools alone."""
    slot.block.address = 0
    block = cython.declare(Block, slot.block)
    if status in (NO_MEMORY, AT_CAP):
        resource.trim()
        status = resource.take(cython.address(block), slot.stream)
    if status in (NO_MEMORY, AT_CAP):
        return False
    resource._retry(cython.address(block), slot.stream, status)  # raises for any other failure
    slot.block = block
    return True
