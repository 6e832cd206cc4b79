"""The streams and the scratch memory of the waves that are in flight."""

from collections import deque
from dataclasses import dataclass

from memferry.backends.device import Device, Stream
from memferry.errors import OutOfMemory
from memferry.memory.buffer import Buffer
from memferry.memory.registry import get_resource

# A wave takes as long as its largest page, so several must overlap. CUDA has 8 hardware queues by default.
MOST_SLOTS = 8


@dataclass
class Slot:
    """Its stream keeps one wave from overwriting the one before."""

    stream: Stream
    buffer: Buffer | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.buffer is None else self.buffer.nbytes

    def vacate(self) -> None:
        if self.buffer is not None:
            self.stream.synchronize()
            self.buffer = None


class Slots:
    """Together they stay within a budget, and within what the device has left."""

    def __init__(self, device: Device, budget_bytes: int) -> None:
        self._device, self._budget_bytes = device, budget_bytes
        self._ring: deque[Slot] = deque()
        self.wave_bytes = budget_bytes // MOST_SLOTS

    def next(self) -> Slot:
        """The oldest, if it is idle: the driver takes milliseconds to give a slot memory and take it back."""
        if len(self._ring) == MOST_SLOTS or (self._ring and self._ring[0].stream.done()):
            self._ring.rotate(-1)
        else:
            self._ring.append(Slot(self._device.companion(("parquet", len(self._ring)))))
        return self._ring[-1]

    def fit(self, slot: Slot, nbytes: int) -> Buffer:
        if slot.buffer is not None and slot.nbytes >= nbytes:
            return slot.buffer
        slot.vacate()
        nbytes = max(
            nbytes, min(nbytes + nbytes // 4, self.wave_bytes)
        )  # the next wave may be a little larger
        others = [other for other in self._ring if other.nbytes]
        while True:
            if not others or sum(other.nbytes for other in others) + nbytes <= self._budget_bytes:
                try:
                    slot.buffer = get_resource(self._device).allocate(nbytes, slot.stream)
                    return slot.buffer
                except OutOfMemory:
                    if not others:
                        raise
            others.pop(0).vacate()

    def drain(self, but: Stream) -> None:
        """Wait for the waves on all streams but one."""
        for slot in self._ring:
            if slot.stream is not but:
                slot.vacate()

    def hold_up(self, stream: Stream) -> None:
        for slot in self._ring:
            stream.wait(slot.stream)
