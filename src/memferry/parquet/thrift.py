"""Reading Thrift's compact protocol, in which Parquet writes footers and page headers.

Nothing is read past a cursor's end. After a failure every read gives 0, which ends all structures and lists,
so a caller need only look at `failed` when it is done.
"""

import cython
from cython.cimports.libc.stdint import int32_t, int64_t, uint32_t, uint64_t
from cython.cimports.memferry.parquet.thrift import (
    BINARY,
    BYTE,
    DOUBLE,
    FALSE,
    FIELD,
    I16,
    I32,
    I64,
    LIST,
    MAP,
    SET,
    STOP,
    STRUCT,
    TRUE,
    UUID,
)

DEEPEST = cython.declare(cython.int, 64)


def _pass_over(cursor: cython.pointer, nbytes: int) -> None:
    if nbytes > cython.cast(uint64_t, cursor.end - cursor.at):
        cursor.ran_out = not cursor.failed or cursor.ran_out
        cursor.failed = True
    elif not cursor.failed:
        cursor.at += nbytes


def _byte(cursor: cython.pointer) -> int:
    _pass_over(cursor, 1)
    return 0 if cursor.failed else cursor.at[-1]


def _varint(cursor: cython.pointer) -> int:
    value = cython.declare(uint64_t, 0)
    for index in range(10):
        byte = _byte(cursor)
        value |= cython.cast(uint64_t, byte & 127) << (7 * index)
        if byte < 128:
            return 0 if cursor.failed else value
    cursor.failed = True
    return 0


def read_i32(cursor: cython.pointer) -> int:
    zigzag = cython.cast(uint32_t, _varint(cursor))
    return cython.cast(int32_t, zigzag >> 1) ^ -cython.cast(int32_t, zigzag & 1)


def read_i64(cursor: cython.pointer) -> int:
    zigzag = _varint(cursor)
    return cython.cast(int64_t, zigzag >> 1) ^ -cython.cast(int64_t, zigzag & 1)


def next_key(cursor: cython.pointer, previous: int) -> int:
    """The key of the field after the one with the key `previous`, or 0 at the structure's end."""
    byte = _byte(cursor)
    if byte % 16 == STOP:
        return 0
    number = cython.declare(cython.int, previous // FIELD + byte // 16)
    if byte < 16:
        number = read_i32(cursor)
    return (number & 0xFFFF) * FIELD + byte % 16


def read_length(cursor: cython.pointer, element: cython.pointer) -> int:
    """A list's length, which is never more than the bytes that are left, and the type of its elements."""
    byte = _byte(cursor)
    element[0] = byte % 16
    count = cython.declare(uint64_t, byte // 16)
    if count == 15:
        count = _varint(cursor)
    if count > cython.cast(uint64_t, cursor.end - cursor.at):
        _pass_over(cursor, count)
        return 0
    return count


def skip_field(cursor: cython.pointer, key: int) -> None:
    _skip(cursor, key % FIELD, 0)


def _skip(cursor: cython.pointer, kind: int, depth: int) -> None:
    element = cython.declare(cython.int, 0)
    if depth > DEEPEST:
        cursor.failed = True
    elif kind in (I16, I32, I64):
        _varint(cursor)
    elif kind == BINARY:
        _pass_over(cursor, _varint(cursor))
    elif kind == STRUCT:
        key = next_key(cursor, 0)
        while key:
            _skip(cursor, key % FIELD, depth + 1)
            key = next_key(cursor, key)
    elif kind in (LIST, SET):
        count = read_length(cursor, cython.address(element))
        _skip_elements(cursor, count, element, element, depth)
    elif kind == MAP:
        count = cython.cast(uint32_t, _varint(cursor))
        if count:
            element = _byte(cursor)
            _skip_elements(cursor, 2 * count, element // 16, element % 16, depth)
    elif kind in (BYTE, DOUBLE, UUID):
        _pass_over(cursor, 1 if kind == BYTE else 8 if kind == DOUBLE else 16)
    elif kind not in (TRUE, FALSE):  # a field's truth is in its key
        cursor.failed = True


def _skip_elements(cursor: cython.pointer, count: int, first: int, second: int, depth: int) -> None:
    index = cython.declare(int64_t, 0)
    while index < count and not cursor.failed:
        kind = second if index % 2 else first
        _skip(cursor, BYTE if kind in (TRUE, FALSE) else kind, depth + 1)
        index += 1
