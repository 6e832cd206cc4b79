"""The exceptions that memferry raises, and the log that its slower paths report to."""

import functools
import importlib
from typing import Any


class Error(Exception):
    """Base of memferry's own exceptions."""


class OutOfMemory(Error, MemoryError):
    """A request did not fit, even after everything idle was reclaimed. The resource keeps working."""


class DeviceError(Error, RuntimeError):
    """A device is unknown or unusable, or its driver refused a call."""


class FormatError(Error, ValueError):
    """A file is not what it claims to be."""


def import_extra(name: str, extra: str | None = None) -> Any:
    """An optional library, or an error that names the extra that brings it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {name}: install memferry's [{extra or name}] extra") from error


@functools.lru_cache(maxsize=256)
def report_slow_path(reason: str, *, warn: bool = False) -> None:
    """Log, once for each distinct reason, why a fallback ran."""
    import logging  # a fifth of memferry's import time

    logging.getLogger("memferry").log(logging.WARNING if warn else logging.INFO, reason)
