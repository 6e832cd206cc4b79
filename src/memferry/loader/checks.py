"""Checking arguments."""

import operator
from typing import Any


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function that takes a batch, not {transform!r}")
