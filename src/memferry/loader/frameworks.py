"""What the interpreted modules here need from the compiled ones for arrays."""

from array import array
from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.memferry.arrays import trees
from cython.cimports.memferry.arrays.frameworks import lookup
from cython.cimports.memferry.backends.base import PINNED

from memferry.arrays.frameworks.base import Framework
from memferry.arrays.view import View
from memferry.backends.device import Device
from memferry.sizes import MOST_LEVELS

_CHILDLESS = (int, float, str, bytearray, memoryview, array)
# Copying this much takes less of a training loop's time than receiving it from a thread.
QUICK_BYTES = cython.declare(cython.size_t, 256 << 10)


def framework_named(name: str | None) -> Framework:
    """None stands for memferry's own arrays."""
    framework: Framework = lookup.for_result(lookup.by_name(name), None)
    return framework


def is_quick_to_upload(tree: list[Any], device: Device) -> bool:
    """Whether `to_device` only queues it. For device or pinned arrays, or two streams, that call waits."""
    view = cython.declare(View)
    nbytes = cython.declare(cython.size_t, 0)
    views: list[View] = []
    trees.flatten(tree, views)
    for view in views:
        nbytes += view.nbytes
        if view.device is not None or view.framework is not cython.cast(View, views[0]).framework:
            return False
        if nbytes > QUICK_BYTES or device.started().locate(view.low).kind == PINNED:
            return False
    return True


def with_leaves_changed(node: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Only the containers in which `change` replaces a leaf are copied."""
    if depth > MOST_LEVELS:
        raise RecursionError(f"the batch contains itself, or is more than {MOST_LEVELS} levels deep")
    is_leaf = isinstance(node, _CHILDLESS) or hasattr(type(node), "__dlpack__")
    branch = cython.declare(trees.Branch, None if is_leaf else trees._open(node))
    if branch is None:
        return change(node)
    values, is_changed = [], False
    for value in branch.values:
        values.append(with_leaves_changed(value, change, depth + 1))
        is_changed |= values[-1] is not value
    return trees._reassemble(branch, values) if is_changed else node
