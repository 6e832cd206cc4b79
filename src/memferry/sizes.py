"""Byte counts as people write and read them, and the limits that several layers share."""

import operator
import re
from typing import SupportsIndex

Size = SupportsIndex | str

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
LARGEST = 1 << 60
MOST_DIMENSIONS = 64  # as in NumPy
MOST_LEVELS = 200  # of a tree or a schema, which are walked by recursion

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def parse_size(size: Size, whole_bytes: int) -> int:
    """The bytes in an int or in text such as "2GiB", "1.5 GB" or "25%" (of `whole_bytes`)."""
    if isinstance(size, str):
        nbytes = _parse_text(size, whole_bytes)
    elif isinstance(size, (int, SupportsIndex)) and not isinstance(size, bool):  # a protocol is slow to test
        nbytes = operator.index(size)
    else:
        raise TypeError(f"a size is an int or text such as '2GiB', not {size!r}")
    if nbytes < 0:
        raise ValueError(f"a size cannot be negative: {size!r}")
    return nbytes


def _parse_text(text: str, whole_bytes: int) -> int:
    match = re.fullmatch(r"\s*(-?\d+)(?:\.(\d+))?\s*([a-z]*|%)\s*", text.lower())
    if match is None or (match[3] != "%" and match[3] not in _UNITS):
        raise ValueError(f"cannot read {text!r} as a size; write it like 4096, '2GiB', '1.5GB' or '25%'")
    decimals = match[2] or ""
    if decimals.strip("0") and match[3] in ("", "b"):
        raise ValueError(f"a size is a whole number of bytes, not {text!r}; write a share like '50%'")
    digits, scale = int(match[1] + decimals), int(10 ** len(decimals))
    if match[3] == "%":
        return digits * whole_bytes // (scale * 100)
    return int(digits * _UNITS[match[3]] // scale)


def unit_for(nbytes: int) -> tuple[int, str]:
    """The size and the name of the largest unit that `nbytes` fills."""
    for unit, name in ((1 << 40, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if nbytes >= unit:
            return unit, name
    return 1, "B"


def format_size(nbytes: int) -> str:
    """A short form such as "1.5 GiB"."""
    unit, name = unit_for(nbytes)
    return f"{nbytes / unit:.4g} {name}"
