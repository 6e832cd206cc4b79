"""Sharing a device, its queue and its arrays with other Vulkan code. Handles come out as integers."""

import ctypes
import operator
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import vulkan as vk

from memferry.backends import discovery
from memferry.backends.device import Device, Stream, backend_of
from memferry.backends.vulkan.context import QueueName, adopt_context
from memferry.backends.vulkan.instance import OLDEST_VERSION, describe, number_of
from memferry.errors import DeviceError
from memferry.memory.resource import trim
from memferry.system.guards import Guarded
from memferry.vulkan.operands import Operands
from memferry.vulkan.pipelines import drop_pipelines

_lending: dict[Device, threading.Lock] = {}
_borrowers: dict[Device, int] = {}


@dataclass(frozen=True)
class Handles:
    """The Vulkan objects behind a device. They stay memferry's, unless the device was adopted."""

    instance: int
    physical_device: int
    device: int
    queue_family: int
    """That of `mf.vulkan.queue`."""
    queue_families: tuple[int, ...]
    """Those that may use an array's buffer with no transfer of ownership."""


@dataclass(frozen=True)
class Export:
    """Where an array lies, and when it is ready. This does not keep the array alive."""

    buffer: int
    offset: int
    nbytes: int
    semaphore: int
    """A timeline semaphore, to wait for and never to signal."""
    value: int


def _vulkan_device(name: Any) -> Device:
    device = discovery.device("vulkan" if name is None else name)
    if device.kind != "vulkan":
        raise ValueError(f"{device} is not a Vulkan device")
    backend_of(device).check_health("use Vulkan")
    return device


def _as_number(handle: Any, kind: str) -> int:
    if isinstance(handle, ctypes.c_void_p):
        handle = handle.value or 0
    if isinstance(handle, bool) or not isinstance(handle, int | vk.ffi.CData):
        raise TypeError(f"a {kind} is an int, or a ctypes or cffi pointer, not {type(handle).__name__}")
    if not (number := number_of(handle)):
        raise ValueError(f"the {kind} is null")
    return number


def _as_handle(handle: Any, kind: str) -> Any:
    return vk.ffi.cast(kind, _as_number(handle, kind))


def handles(device: Any = None) -> Handles:
    """The handles of a Vulkan device: by default, vulkan:0."""
    context = backend_of(_vulkan_device(device)).context
    owners = (context.adapter.instance, context.adapter.handle, context.handle)
    instance, physical_device, logical_device = map(number_of, owners)
    return Handles(instance, physical_device, logical_device, context.compute.family, tuple(context.families))


@contextmanager
def queue(device: Any = None) -> Iterator[int]:
    """The device's compute VkQueue, for this thread alone within a `with` block.

    Other threads' work on the device is held back meanwhile, so submit and leave.
    """
    place = _vulkan_device(device)
    backend = backend_of(place)
    if _borrowers.get(place) == threading.get_ident():
        raise DeviceError(f"this thread has the queue of {place} already")
    with Guarded(_lending.setdefault(place, threading.Lock())):
        _borrowers[place] = threading.get_ident()
        try:
            backend.lend_queues(True)
            yield backend.context.queue(backend.context.compute)
        finally:
            del _borrowers[place]
            backend.lend_queues(False)


def export(array: Any, *, stream: Any = None) -> Export:
    """An array's VkBuffer and offset, and the semaphore value at which the work queued on it is done.

    This blocks until the driver has that work, not until it has run. Afterwards, give your own work's
    semaphore to `wait_for` with the same stream, which is by default the array's.
    """
    operands = Operands([array], stream)
    backend = backend_of(operands.stream.device)
    [(address, nbytes)] = operands.extents()
    if not nbytes:
        raise ValueError("an empty array has no VkBuffer")
    buffer, offset = backend.buffer_at(address, nbytes)
    operands.claim()
    return Export(buffer, offset, nbytes, *backend.signal(operands.stream.handle))


def wait_for(semaphore: Any, value: int, *, stream: Stream) -> None:
    """Hold later work on `stream`, and the reuse of its arrays, until a timeline semaphore has `value`.

    The caller does not block. The semaphore must live until the stream has passed this point.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be one of memferry's, not {type(stream).__name__}")
    if not 0 <= operator.index(value) < 1 << 64:
        raise ValueError(f"a semaphore's value is from 0 to 2**64 - 1, not {value}")
    backend = backend_of(_vulkan_device(stream.device))
    backend.wait_semaphore(stream.handle, _as_number(semaphore, "VkSemaphore"), value)


def adopt(
    instance: Any,
    physical_device: Any,
    device: Any,
    queue_family: int,
    *,
    queue_index: int = 0,
    transfer_family: int | None = None,
    extensions: Iterable[str] = (),
) -> Device:
    """A new memferry device over your VkDevice, which has Vulkan 1.2 and `timelineSemaphore` enabled.

    memferry submits to queue `queue_index` of `queue_family`, and to queue 0 of `transfer_family`; use
    those only within `mf.vulkan.queue`. `extensions` are those that you enabled. Call `release` before
    you destroy the VkDevice.
    """
    compute = QueueName(operator.index(queue_family), operator.index(queue_index))
    transfer = (
        compute if transfer_family in (None, queue_family) else QueueName(operator.index(transfer_family))
    )
    handle = _as_handle(device, "VkDevice")
    # Vulkan cannot be asked which version an instance was made for.
    adapter = describe(
        _as_handle(instance, "VkInstance"), _as_handle(physical_device, "VkPhysicalDevice"), OLDEST_VERSION
    )
    return discovery.adopt_vulkan(adopt_context(adapter, handle, compute, transfer, frozenset(extensions)))


def release(device: Any) -> None:
    """Wait for an adopted device, destroy all that memferry made on it, and stop using it.

    Raises `DeviceError`, and changes nothing, while any of its memory is in use.
    """
    place = discovery.device(device)
    if place not in discovery.devices() or place.kind != "vulkan" or not backend_of(place).context.is_adopted:
        raise ValueError(f"{place} is not an adopted device")
    with suppress(DeviceError):  # a lost device can be released too
        place.synchronize()
    trim()
    backend_of(place).release()
    drop_pipelines(place)
    discovery.forget_vulkan(place)
