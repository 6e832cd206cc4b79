"""What the interpreted modules here need from the compiled ones for arrays."""

from typing import Any

from cython.cimports.memferry.arrays import trees
from cython.cimports.memferry.arrays.frameworks import lookup

from memferry.arrays.frameworks.base import Framework
from memferry.arrays.view import View


def framework_named(name: str | None) -> Framework:
    """None stands for memferry's own arrays."""
    framework: Framework = lookup.for_result(lookup.by_name(name), None)
    return framework


def has_device_array(tree: list[Any]) -> bool:
    views: list[View] = []
    trees.flatten(tree, views)
    return any([view.device is not None for view in views])  # noqa: C419 - Cython has no closure here
