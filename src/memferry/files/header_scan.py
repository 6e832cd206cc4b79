"""A quick way through a safetensors header that is written as its library, or memferry, writes it.

Each entry is `"name":{"dtype":"CODE","shape":[...],"data_offsets":[start,end]}`. This only finds the parts.
At anything else, right or wrong, it gives up and leaves the header to the JSON parser.
"""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.libc.string import strchr, strlen, strncmp
from cython.cimports.memferry.files.header_scan import PyUnicode_DecodeUTF8

from memferry.arrays.view import View

MOST_DIGITS = cython.declare(cython.int, 18)


def scan_entries(
    text: bytes,
    position: int,
    data_start: int,
    data_bytes: int,
    describe_type: Callable[[str, list[int], Any], View],
    handle: Any,
) -> dict[str, View] | None:
    """The entries from `position` to the end of the header. `describe_type` is asked once for each type."""
    first = cython.declare(cython.p_const_char, text)  # which ends with a zero byte, where every loop stops
    at = cython.declare(cython.p_const_char, first + position)
    start = cython.declare(cython.size_t, 0)
    end = cython.declare(cython.size_t, 0)
    model = cython.declare(View)
    models: dict[bytes, View] = {}
    arrays: dict[str, View] = {}
    while True:
        name = _after(at, b'"')
        at = _after_text(name)
        kind = _after(at, b'":{"dtype":"')
        kind_end = strchr(kind, ord("]")) if kind else cython.NULL
        offsets = _after(kind_end, b'],"data_offsets":[')
        offsets = _after(_after_number(offsets, cython.address(start)), b",")
        rest = _after(_after_number(offsets, cython.address(end)), b"]}")
        if not rest:
            return None
        key = kind[: kind_end + 1 - kind]
        model = models.get(key)
        if model is None:
            code_end = _after_text(kind)
            shape: list[int] = []
            if _after_sizes(_after(code_end, b'","shape":['), shape) != kind_end:
                return None
            code = PyUnicode_DecodeUTF8(kind, code_end - kind, cython.NULL)
            model = models[key] = describe_type(code, shape, handle)
        if end > data_bytes or start + model.nbytes != end:
            return None
        count = len(arrays)
        arrays[PyUnicode_DecodeUTF8(name, at - name, cython.NULL)] = model.moved_to(data_start + start)
        if len(arrays) == count:  # the name is repeated
            return None
        at = _after(rest, b",")
        if not at:
            return arrays if text[rest - first :].rstrip(b" ") == b"}" else None


def _after(at: cython.p_const_char, expected: cython.p_const_char) -> cython.p_const_char:
    """Null if the text there is another, or `at` is null."""
    if not at or strncmp(at, expected, strlen(expected)):
        return cython.NULL
    return at + strlen(expected)


def _after_text(at: cython.p_const_char) -> cython.p_const_char:
    """Up to a quote, an escape or a control character."""
    while at and cython.cast(cython.uchar, at[0]) >= ord(" ") and at[0] not in b'"\\':
        at += 1
    return at


def _after_sizes(at: cython.p_const_char, sizes: list[int]) -> cython.p_const_char:
    size = cython.declare(cython.size_t, 0)
    while at and at[0] != ord("]"):
        if sizes:
            at = _after(at, b", ") or _after(at, b",")
        at = _after_number(at, cython.address(size))
        sizes.append(size)
    return at


def _after_number(at: cython.p_const_char, number: cython.pointer) -> cython.p_const_char:
    digits = cython.declare(cython.int, 0)
    number[0] = 0
    while at and digits < MOST_DIGITS and ord("0") <= at[digits] <= ord("9"):
        number[0] = number[0] * 10 + (at[digits] - ord("0"))
        digits += 1
    if not digits or (digits > 1 and at[0] == ord("0")):
        return cython.NULL
    return at + digits
