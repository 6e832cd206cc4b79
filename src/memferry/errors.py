"""The exceptions that memferry raises, and the log that its slower paths report to."""

import functools


class Error(Exception):
    """Base of memferry's own exceptions."""


class OutOfMemory(Error, MemoryError):
    """A request did not fit, even after everything idle was reclaimed. The resource keeps working."""


class DeviceError(Error, RuntimeError):
    """A device is unknown or unusable, or its driver refused a call."""


class FormatError(Error, ValueError):
    """A file is not what it claims to be."""


@functools.lru_cache(maxsize=256)
def report_slow_path(reason: str, *, warn: bool = False) -> None:
    """Log, once for each distinct reason, why a fallback ran."""
    import logging  # a fifth of memferry's import time

    logging.getLogger("memferry").log(logging.WARNING if warn else logging.INFO, reason)
