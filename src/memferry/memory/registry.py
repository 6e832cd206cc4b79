"""Which resource serves each device and kind of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import cython
from cython.cimports.cpython.contextvars import get_value
from cython.cimports.memferry.backends.base import MemoryKind

from memferry.backends import discovery
from memferry.backends.device import Device
from memferry.memory.recipes import recipe_in_force
from memferry.memory.recorder import as_configured, follow_trace_setting
from memferry.memory.resource import KIND_NAMES, Resource, kind_named, require_resource

AnyResource = TypeVar("AnyResource", bound=Resource)

# One mapping from device to resource for each kind. Host memory has no device.
_in_force = cython.declare(list, [{}, {}, {}])
_overrides = cython.declare(object, ContextVar("memferry_resources", default=None))


def current(device: Device | None, kind: MemoryKind) -> Resource:
    overrides = get_value(_overrides)
    if overrides is not None and (device, kind) in overrides:
        return overrides[device, kind]
    resources = cython.cast(dict, _in_force[cython.cast(cython.int, kind)])
    resource = resources.get(device)
    return resources.setdefault(device, _default(device, kind)) if resource is None else resource


def _default(device: Device | None, kind: int) -> Resource:
    return as_configured(recipe_in_force(KIND_NAMES[kind], device).build(device))


def renew(kinds: list[str], only: Device | None, trace: bool) -> None:
    """Follow changed pool settings for some kinds, and perhaps a changed trace. An error replaces nothing."""
    replacements = []
    for kind, name in KIND_NAMES.items():
        places = [device for device in list(_in_force[kind]) if only in (None, device)]
        if name in kinds:
            recipe_in_force(name, only)  # a misspelling is an error now, even if no device has started
            replacements += [
                (kind, device, _default(device, kind)) for device in ([None] if name == "host" else places)
            ]
        elif trace:
            replacements += [(kind, device, as_configured(_in_force[kind][device])) for device in places]
    follow_trace_setting()
    for kind, device, resource in replacements:
        _in_force[kind][device] = resource


def get_resource(device: Any = None, kind: str = "device") -> Resource:
    """The resource in force for a device and a kind of memory: "device", "pinned" or "host"."""
    chosen = None if kind == "host" and device is None else discovery.device(device)
    return current(None if kind == "host" else chosen, kind_named(kind))


def set_resource(resource: Resource) -> Resource:
    """Put a resource in force for its device and kind, in all threads. Returns the one that it replaces.

    Live buffers stay valid, and go back to the resource that they came from.
    """
    device, kind = _place_of(resource)
    previous: Resource = _in_force[kind].get(device) or _default(device, kind)
    _in_force[kind][device] = resource
    return previous


@contextmanager
def using(resource: AnyResource) -> Iterator[AnyResource]:  # noqa: UP047 (Cython lacks the syntax)
    """Put a resource in force within a `with` block, for this thread or asyncio task alone."""
    token = _overrides.set({**(_overrides.get() or {}), _place_of(resource): resource})
    try:
        yield resource
    finally:
        _overrides.reset(token)


def _place_of(resource: Resource) -> tuple[Device | None, int]:
    require_resource(resource)
    return resource.device, kind_named(resource.kind)
