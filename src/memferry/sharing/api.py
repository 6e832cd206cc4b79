"""`share`: one call that puts the libraries of a process on one pool."""

import importlib.util
import sys
import threading
import weakref
from typing import Literal

from memferry.backends.discovery import started_devices
from memferry.memory import neighbours
from memferry.memory.recipes import recipe_in_force
from memferry.memory.registry import set_resource
from memferry.memory.resource import Resource, require_resource, stack_of
from memferry.memory.sources import DriverPool
from memferry.sharing import ledger
from memferry.sharing.plan import DRIVER_POOL, MODULES, Plan, library
from memferry.sharing.torch_errands import check_stack, shared_resource
from memferry.system.guards import Guarded

_sharing = threading.RLock()
_given: weakref.WeakSet[Resource] = weakref.WeakSet()


def share(resource: Resource | None = None, *, torch: Literal["native", "pool"] = "native") -> dict[str, str]:
    """Put memferry, CuPy, Numba, JAX and XGBoost on the driver's default pool. Returns what each draws on.

    With `torch="pool"`, PyTorch gives up its own allocator and joins them. A `resource` is put in force for
    its device, and serves all but JAX and XGBoost. A library that is imported later is switched then; one
    that has started and cannot be switched is a `DeviceError`, and nothing changes. A later call may add a
    resource or PyTorch, and undoes nothing.
    """
    if torch not in ("native", "pool"):
        raise ValueError(f"torch must be 'native' or 'pool', not {torch!r}")
    if resource is not None:
        _check_resource(resource)
        _given.add(resource)
    with Guarded(_sharing):
        stacks = _stacks_with(resource)
        plan = Plan(torch == "pool" or neighbours.is_all_pooled(), _describe(stacks))
        if plan.pools_torch:
            for stack in stacks:
                check_stack(stack)
        sources = {name: library(name).prepare(plan) for name in MODULES}
        if resource is not None:
            set_resource(resource)
        neighbours.admit(torch_too=plan.pools_torch)
        for name in MODULES:
            library(name).switch(plan)
    return {"memferry": plan.source} | {
        name: source if _is_installed(name) else "nothing, as it is not installed"
        for name, source in sources.items()
    }


def _check_resource(resource: Resource) -> None:
    require_resource(resource)
    if resource.kind != "device":
        raise ValueError(
            f"share() takes device memory, not {resource!r}; CuPy's pinned memory follows mf.set_resource()"
        )
    if resource.device.kind != ledger.served_kind():
        raise ValueError(
            f"the libraries use {ledger.served_kind()} devices here, so {resource!r} cannot serve them"
        )


def _stacks_with(resource: Resource | None) -> list[Resource]:
    """What will be in force on the devices that have started."""
    return [
        resource if resource is not None and resource.device is device else shared_resource(device)
        for device in started_devices()
        if device.kind == ledger.served_kind()
    ]


def _describe(stacks: list[Resource]) -> str:
    """Only the stacks that are the user's own, or that do without the driver's pool, are spelt out."""
    chosen = [stack for stack in stacks if stack in _given or not isinstance(stack_of(stack)[-1], DriverPool)]
    names = [
        " over ".join(type(layer).__name__ for layer in stack_of(stack)) + f" on {stack.device}"
        for stack in chosen
    ]
    if names:
        return ", ".join(names)
    return "the driver, with no pool" if recipe_in_force("device", None).pool_type == "none" else DRIVER_POOL


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return sys.modules[name] is not None
    return importlib.util.find_spec(name) is not None
