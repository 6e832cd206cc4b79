"""The settings in force: those given to `configure`, else those in the environment."""

import os
from typing import Any

chosen: dict[str, Any] = {}


def variable(name: str) -> str:
    """The environment variable behind a setting."""
    return f"MEMFERRY_{name.upper()}"


def setting(name: str) -> Any:
    """The value of a setting, or None if it is left to memferry."""
    if name in chosen:
        return chosen[name]
    return os.environ.get(variable(name)) or None


def count_setting(name: str) -> int | None:
    """The value of a setting that counts something."""
    value = setting(name)
    return None if value is None else check_count(name, value)


def check_count(name: str, value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= 256:
        raise ValueError(f"{name} ({variable(name)}) must be a whole number from 1 to 256, not {value!r}")
    return int(text)
