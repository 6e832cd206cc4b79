"""Where a file's column chunks lie.

pyarrow reads the schema. Asking it for each chunk as well would take longer than decoding a wide table.
"""

from collections.abc import Callable
from typing import Any

import cython
from cython.cimports.libc.limits import INT_MAX
from cython.cimports.libc.stdint import int64_t, uint8_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.parquet.footer import Chunk
from cython.cimports.memferry.parquet.thrift import (
    BINARY,
    FIELD,
    I32,
    I64,
    LIST,
    STRUCT,
    Cursor,
    next_key,
    read_i32,
    read_i64,
    read_length,
    skip_field,
)

from memferry.errors import FormatError
from memferry.sizes import MOST_LEVELS

# Stands for the codec of a chunk that is encrypted, lies in another file, or is not described in full.
OUT_OF_REACH = cython.declare(cython.int, -1)
# The fields that an entry must have take more. This keeps the chunks' table near the footer's size.
SMALLEST_CHUNK_ENTRY_BYTES = cython.declare(int64_t, 16)
MOST_ENTRIES = cython.declare(int64_t, 1_000_000)  # row groups, or fields of the schema; as in pyarrow
NO_ROWS, NO_ROW_GROUPS = b"\x00", b"\x0c"
TRAILER_BYTES = 8  # after the footer: its length and the magic
ONE_ROW_GROUP = b"\x1c"


class Footer:
    outline: bytes  # the footer with no rows in it, which files of one schema and writer have in common
    group_rows: list[int]
    leaf_count: int
    _chunks: cython.pointer
    _file_bytes: int
    _group_edges: list[int]  # of their entries, counted back from the footer's end
    _gap_in_outline: int  # where the row groups were

    def __init__(self, data: bytes, file_bytes: int) -> None:
        first = cython.cast(cython.pointer[cython.const[uint8_t]], cython.cast(bytes, data))
        cursor = cython.declare(Cursor, Cursor(first, first + len(data), False, False))
        self._file_bytes = file_bytes
        self.group_rows, self._group_edges = [], []
        pieces: list[bytes] = []
        copied, file_rows = 0, 0
        key = next_key(cython.address(cursor), 0)
        while key and len(pieces) <= 4:
            start = cursor.at - first
            if key == 2 * FIELD + LIST:
                _check_schema(cython.address(cursor))
            elif key == 4 * FIELD + LIST:
                self._gap_in_outline = sum(map(len, pieces)) + start - copied
                self._read_groups(cython.address(cursor))
            elif key == 3 * FIELD + I64:
                file_rows = read_i64(cython.address(cursor))
            else:
                skip_field(cython.address(cursor), key)
            if key in (3 * FIELD + I64, 4 * FIELD + LIST):
                pieces += [data[copied:start], NO_ROW_GROUPS if key % FIELD == LIST else NO_ROWS]
                copied = cursor.at - first
            key = next_key(cython.address(cursor), key)
        # There must be one count of rows, which some writers leave at 0, and one list of row groups.
        if cursor.failed or len(pieces) != 4 or file_rows > sum(self.group_rows):
            raise FormatError("its footer is damaged")
        self.outline = b"".join([*pieces, data[copied:]])

    def __dealloc__(self) -> None:
        free(self._chunks)

    def excerpt(self, group: int, read_at: Callable[[int, int], bytes]) -> bytes:
        """The footer of the same file with this row group alone. `read_at` takes a size and an offset."""
        start, end = self._group_edges[group], self._group_edges[group + 1]
        entry = read_at(start - end, self._file_bytes - TRAILER_BYTES - start)
        gap = self._gap_in_outline
        return b"".join([self.outline[:gap], ONE_ROW_GROUP, entry, self.outline[gap + 1 :]])

    def chunk(self, group: int, leaf: int) -> cython.pointer:
        if not (0 <= group < len(self.group_rows) and 0 <= leaf < self.leaf_count):
            raise IndexError(f"there is no column {leaf} in row group {group}")
        return self._chunks + group * self.leaf_count + leaf

    def unpacked_bytes(self, group: int, leaves: range) -> int:
        """The size of some columns' pages once decompressed, as the footer has it."""
        return sum([max(self.chunk(group, leaf).unpacked_bytes, 0) for leaf in leaves])

    def claim(self, group: int, leaf: int) -> tuple[int, int]:
        """A chunk's values, with nulls and empty lists, and the bytes that hold them."""
        chunk = self.chunk(group, leaf)
        return chunk.num_values * (chunk.codec != OUT_OF_REACH), max(chunk.nbytes, 0)

    def unusual(self, group: int, columns: list[Any], codecs: tuple[int, ...]) -> list[tuple[Any, int]]:
        """Of some `StoredColumn`s of one leaf each: those with another codec or a fault, and their codecs."""
        found = []
        for stored in columns:
            leaf = stored.leaves.start
            codec = self.chunk(group, leaf).codec
            if codec not in codecs or self.fault_in(group, leaf, stored.repeated[0]) is not None:
                found.append((stored, codec))
        return found

    def fault_in(self, group: int, leaf: int, repeated: bool) -> str | None:
        """Why a chunk cannot be what the footer claims."""
        chunk = self.chunk(group, leaf)
        rows = cython.declare(int64_t, self.group_rows[group])
        if chunk.codec == OUT_OF_REACH:
            return None
        if not (0 <= chunk.start <= self._file_bytes and 0 <= chunk.nbytes <= self._file_bytes - chunk.start):
            return f"its {chunk.nbytes:,} bytes at {chunk.start:,} do not lie within the file"
        if chunk.num_values < rows or (chunk.num_values > rows and not repeated):
            return f"it claims {chunk.num_values:,} values for {rows:,} rows"
        return None

    def has_sound_statistics(self, leaves: list[Any]) -> bool:
        """Whether those of every chunk fit its `Leaf`. pyarrow ends the process if it filters by others."""
        for index, leaf in enumerate(leaves):
            for group in range(len(self.group_rows)):
                chunk = self.chunk(group, index)
                if (
                    chunk.codec == OUT_OF_REACH
                    or chunk.physical_type != leaf.physical_type
                    or chunk.shortest_bound_bytes < leaf.value_bytes
                    or chunk.repetition_levels not in (0, leaf.repetition_levels)
                    or chunk.definition_levels not in (0, leaf.definition_levels)
                    or (chunk.counts_string_bytes and leaf.value_bytes)
                ):
                    return False
        return True

    def _read_groups(self, cursor: cython.pointer) -> int:
        rows = cython.declare(int64_t)
        cursor.failed |= bool(self.group_rows)
        count = _read_structs(cursor, "row groups")
        self._group_edges.append(cursor.end - cursor.at)
        while len(self.group_rows) < count and not cursor.failed:
            rows, has_columns = -1, False
            key = next_key(cursor, 0)
            while key:
                if key == 1 * FIELD + LIST:
                    has_columns = True
                    self._read_columns(cursor, count)
                elif key == 3 * FIELD + I64:
                    rows = read_i64(cursor)
                else:
                    skip_field(cursor, key)
                key = next_key(cursor, key)
            cursor.failed |= rows < 0 or not has_columns
            self.group_rows.append(rows)
            self._group_edges.append(cursor.end - cursor.at)
        return 0

    def _read_columns(self, cursor: cython.pointer, group_count: int) -> int:
        count = _read_structs(cursor, "columns")
        if not self._chunks and count * SMALLEST_CHUNK_ENTRY_BYTES <= (cursor.end - cursor.at) // group_count:
            self.leaf_count = count
            self._chunks = cython.cast(
                cython.pointer[Chunk], calloc(count * group_count + 1, cython.sizeof(Chunk))
            )
            if not self._chunks:
                raise MemoryError
        if not self._chunks or count != self.leaf_count:
            cursor.failed = True
            return 0
        for leaf in range(count):
            _read_chunk(cursor, self._chunks + len(self.group_rows) * count + leaf)
        return 0


def _read_structs(cursor: cython.pointer, what: str) -> int:
    """The length of a list of structures."""
    element = cython.declare(cython.int, 0)
    count = read_length(cursor, cython.address(element))
    cursor.failed |= count > 0 and element != STRUCT
    if count > MOST_ENTRIES and not cursor.failed:
        raise FormatError(f"it has {count:,} {what}, and the limit is {MOST_ENTRIES:,}")
    return count


def _check_schema(cursor: cython.pointer) -> int:
    """Some releases of pyarrow follow its nesting until the stack overflows."""
    left = cython.declare(int64_t, 1)  # of the innermost group's fields
    left_outside: list[int] = []
    for _ in range(_read_structs(cursor, "fields")):
        children = cython.declare(int64_t, 0)
        key = next_key(cursor, 0)
        while key:
            if key == 5 * FIELD + I32:
                children = read_i32(cursor)
            else:
                skip_field(cursor, key)
            key = next_key(cursor, key)
        left -= 1
        if children > 0:
            left_outside.append(left)
            left = children
            if len(left_outside) > MOST_LEVELS:
                raise FormatError(f"its schema is more than {MOST_LEVELS} levels deep")
        while not left and left_outside:
            left = left_outside.pop()
    return 0


def _read_chunk(cursor: cython.pointer, chunk: cython.pointer) -> None:
    chunk.codec = OUT_OF_REACH
    is_elsewhere = cython.declare(cython.bint, False)
    key = next_key(cursor, 0)
    while key:
        start = cursor.at
        if key == 3 * FIELD + STRUCT:
            _read_metadata(cursor, chunk)
        else:
            skip_field(cursor, key)
        if (key == 1 * FIELD + BINARY and cursor.at > start + 1) or key == 8 * FIELD + STRUCT:
            is_elsewhere = True  # it has a path, or a key
        key = next_key(cursor, key)
    if is_elsewhere:
        chunk.codec = OUT_OF_REACH


def _read_metadata(cursor: cython.pointer, chunk: cython.pointer) -> None:
    dictionary_start = cython.declare(int64_t, 0)
    chunk[0] = Chunk(-1, -1, 0, -1, -1, OUT_OF_REACH, -1, INT_MAX, 0, 0, False)
    key = next_key(cursor, 0)
    while key:
        if key == 1 * FIELD + I32:
            chunk.physical_type = read_i32(cursor)
        elif key == 4 * FIELD + I32:
            chunk.codec = read_i32(cursor)
        elif key == 5 * FIELD + I64:
            chunk.num_values = read_i64(cursor)
        elif key == 6 * FIELD + I64:
            chunk.unpacked_bytes = read_i64(cursor)
        elif key == 7 * FIELD + I64:
            chunk.nbytes = read_i64(cursor)
        elif key == 9 * FIELD + I64:
            chunk.start = read_i64(cursor)
        elif key == 11 * FIELD + I64:
            dictionary_start = read_i64(cursor)
        elif key == 12 * FIELD + STRUCT:
            _read_statistics(cursor, chunk)
        elif key == 16 * FIELD + STRUCT:
            _read_size_statistics(cursor, chunk)
        else:
            skip_field(cursor, key)
        key = next_key(cursor, key)
    # Some writers give 0 for a dictionary that is not there.
    if 0 < dictionary_start < chunk.start:
        chunk.start = dictionary_start


def _read_statistics(cursor: cython.pointer, chunk: cython.pointer) -> None:
    key = next_key(cursor, 0)
    while key:
        start = cursor.at
        if key == 3 * FIELD + I64:
            chunk.null_count = read_i64(cursor)
        else:
            skip_field(cursor, key)
        if key % FIELD == BINARY and not cursor.failed:
            while start[0] > 127:  # its length
                start += 1
            chunk.shortest_bound_bytes = min(chunk.shortest_bound_bytes, cursor.at - start - 1)
        key = next_key(cursor, key)


def _read_size_statistics(cursor: cython.pointer, chunk: cython.pointer) -> None:
    element = cython.declare(cython.int, 0)
    ahead = cython.declare(Cursor)
    key = next_key(cursor, 0)
    while key:
        ahead = cursor[0]
        if key == 1 * FIELD + I64:
            chunk.counts_string_bytes = True
        elif key == 2 * FIELD + LIST:
            chunk.repetition_levels = read_length(cython.address(ahead), cython.address(element))
        elif key == 3 * FIELD + LIST:
            chunk.definition_levels = read_length(cython.address(ahead), cython.address(element))
        skip_field(cursor, key)
        key = next_key(cursor, key)
