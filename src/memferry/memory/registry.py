"""Which resource serves each device and kind of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import cython
from cython.cimports.cpython.contextvars import get_value
from cython.cimports.memferry.backends.base import DEVICE, HOST, MemoryKind

from memferry.backends import discovery
from memferry.backends.device import Device
from memferry.memory.pool import Pool
from memferry.memory.resource import KIND_NAMES, Resource
from memferry.memory.sources import DriverPool, HostMemory, PinnedMemory
from memferry.sizes import MiB
from memferry.system.limits import local_ranks, memory_bytes

AnyResource = TypeVar("AnyResource", bound=Resource)

_KINDS = {name: kind for kind, name in KIND_NAMES.items()}

# One mapping from device to resource for each kind. Host memory has no device.
_in_force = cython.declare(list, [{}, {}, {}])
_overrides = cython.declare(object, ContextVar("memferry_resources", default=None))


def current(device: Device | None, kind: MemoryKind) -> Resource:
    overrides = get_value(_overrides)
    if overrides is not None and (device, kind) in overrides:
        return overrides[device, kind]
    resources = cython.cast(dict, _in_force[kind])
    resource = resources.get(device)
    return resources.setdefault(device, _default(device, kind)) if resource is None else resource


def _default(device: Device | None, kind: MemoryKind) -> Resource:
    if kind == DEVICE:
        return Pool(DriverPool(device), max_idle_bytes=256 * MiB)
    share_bytes = memory_bytes() // local_ranks()
    if kind == HOST:
        return Pool(HostMemory(), max_idle_bytes=share_bytes // 8)
    return Pool(PinnedMemory(device), max_bytes=share_bytes // 4, max_idle_bytes=share_bytes // 8)


def get_resource(device: Any = None, kind: str = "device") -> Resource:
    """The resource in force for a device and a kind of memory: "device", "pinned" or "host"."""
    if kind not in _KINDS:
        raise ValueError(f"kind must be 'device', 'pinned' or 'host', not {kind!r}")
    chosen = None if kind == "host" and device is None else discovery.device(device)
    return current(None if kind == "host" else chosen, _KINDS[kind])


def set_resource(resource: Resource) -> Resource:
    """Put a resource in force for its device and kind, in all threads. Returns the one that it replaces.

    Live buffers stay valid, and go back to the resource that they came from.
    """
    device, kind = _place_of(resource)
    previous: Resource = _in_force[kind].get(device) or _default(device, kind)
    _in_force[kind][device] = resource
    return previous


@contextmanager
def using(resource: AnyResource) -> Iterator[AnyResource]:
    """Put a resource in force within a `with` block, for this thread or asyncio task alone."""
    token = _overrides.set({**(_overrides.get() or {}), _place_of(resource): resource})
    try:
        yield resource
    finally:
        _overrides.reset(token)


def _place_of(resource: Resource) -> tuple[Device | None, int]:
    if not isinstance(resource, Resource):
        raise TypeError(f"expected a memferry resource, not {type(resource).__name__}")
    return resource.device, _KINDS[resource.kind]
