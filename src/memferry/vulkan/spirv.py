"""What a SPIR-V compute shader expects of its caller.

A driver may crash on a shader whose bindings or constants do not match, so they are read and checked first.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

import numpy as np

from memferry.errors import FormatError

MAGIC = 0x07230203
HEADER_WORDS = 5
MOST_SHARED_MEMBERS = 1 << 16  # nested structures multiply, so further ones are not counted
GL_COMPUTE, LOCAL_SIZE, LOCAL_SIZE_ID, WORKGROUP_SIZE = 5, 17, 38, 25


class Op(IntEnum):
    NAME = 5
    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    FUNCTION = 54
    FUNCTION_END = 56
    VARIABLE = 59
    DECORATE = 71
    MEMBER_DECORATE = 72
    EXECUTION_MODE_ID = 331


class Decoration(IntEnum):
    SPEC_ID = 1
    BLOCK = 2
    BUFFER_BLOCK = 3
    ROW_MAJOR = 4
    ARRAY_STRIDE = 6
    MATRIX_STRIDE = 7
    BUILT_IN = 11
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


class Storage(IntEnum):
    UNIFORM = 2
    WORKGROUP = 4
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


@dataclass(frozen=True)
class Binding:
    number: int
    is_uniform: bool


@dataclass(frozen=True)
class Scalar:
    """A number in the push constants, or a specialisation constant."""

    place: int  # its offset, or its constant_id
    code: str  # for `struct`; "?" is a boolean, which takes four bytes
    name: str = ""

    @property
    def nbytes(self) -> int:
        return 4 if self.code == "?" else struct.calcsize(f"<{self.code}")


@dataclass(frozen=True)
class Extent:
    """A size that a specialisation constant may set, such as a work group's along one axis."""

    default: int
    constant_id: int | None = None


@dataclass(frozen=True)
class Interface:
    version: tuple[int, int]
    entry_point: str
    capabilities: frozenset[int]
    extensions: frozenset[str]
    bindings: tuple[Binding, ...]  # by rising number
    push: tuple[Scalar, ...]  # in the order of their declaration
    constants: tuple[Scalar, ...]
    local_size: tuple[Extent, ...]
    shared: tuple[
        tuple[Extent, ...], ...
    ]  # for each member of a work group's memory, the factors of its bytes

    @property
    def push_bytes(self) -> int:
        """In whole words."""
        return -(-max((scalar.place + scalar.nbytes for scalar in self.push), default=0) // 4) * 4


def read_interface(code: bytes) -> Interface:
    """Raises `FormatError` unless `code` looks like a whole compute shader. It is no full validation."""
    if len(code) < 4 * HEADER_WORDS or len(code) % 4 or struct.unpack_from("<I", code)[0] != MAGIC:
        raise FormatError("the shader is not SPIR-V; compile it first, as with `glslangValidator -V`")
    try:
        return _Module(np.frombuffer(code, "<u4").tolist()).interface()
    except FormatError:
        raise
    except (LookupError, ValueError, RecursionError) as error:
        raise FormatError("the shader's SPIR-V is damaged") from error


def _text(words: list[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


class _Module:
    def __init__(self, words: list[int]) -> None:
        self.version = words[1] >> 16 & 0xFF, words[1] >> 8 & 0xFF
        self.operands: defaultdict[int, list[list[int]]] = defaultdict(list)  # by opcode
        self.definitions: dict[int, tuple[int, list[int]]] = {}  # of types and constants, by id
        position, opcode = HEADER_WORDS, 0
        while position < len(words):
            count, opcode = divmod(words[position], 1 << 16)
            if not count or position + count > len(words):
                raise FormatError("the shader's SPIR-V is cut short or damaged")
            operands = words[position + 1 : position + count]
            self.operands[opcode].append(operands)
            if Op.TYPE_BOOL <= opcode <= Op.TYPE_POINTER:
                self.definitions[operands[0]] = opcode, operands[1:]
            elif Op.CONSTANT <= opcode <= Op.SPEC_CONSTANT_COMPOSITE:
                self.definitions[operands[1]] = opcode, [operands[0], *operands[2:]]
            position += count
        if opcode != Op.FUNCTION_END:
            raise FormatError("the shader's SPIR-V is cut short")
        # By id, member (None for the whole) and kind. A decoration with no value gets 1.
        self.decorations: dict[tuple[int, int | None, int], int] = {}
        for target, kind, *values in self.operands[Op.DECORATE]:
            self.decorations[target, None, kind] = values[0] if values else 1
        for target, member, kind, *values in self.operands[Op.MEMBER_DECORATE]:
            self.decorations[target, member, kind] = values[0] if values else 1

    def interface(self) -> Interface:
        entries = {
            _text(name): id for model, id, *name in self.operands[Op.ENTRY_POINT] if model == GL_COMPUTE
        }
        if not entries:
            raise FormatError("the SPIR-V holds no compute shader")
        if len(entries) > 1 and "main" not in entries:
            raise FormatError(
                f"the SPIR-V has several compute shaders and none is main: {', '.join(entries)}"
            )
        entry_point = "main" if "main" in entries else min(entries)
        if entries[entry_point] not in [operands[1] for operands in self.operands[Op.FUNCTION]]:
            raise FormatError("the shader's SPIR-V is cut short")
        return Interface(
            self.version,
            entry_point,
            frozenset(operands[0] for operands in self.operands[Op.CAPABILITY]),
            frozenset(map(_text, self.operands[Op.EXTENSION])),
            tuple(sorted(set(self._bindings()), key=lambda binding: binding.number)),
            tuple(self._push()),
            tuple(self._constants()),
            self._local_size(entries[entry_point]),
            tuple(islice(self._shared(), MOST_SHARED_MEMBERS)) if len(entries) == 1 else (),
        )

    def _decoration(self, target: int, kind: Decoration) -> int | None:
        return self.decorations.get((target, None, kind))

    def _variables(self) -> Iterator[tuple[int, int, int]]:
        """The id, the storage class and the type of each."""
        for pointer, id, storage, *_ in self.operands[Op.VARIABLE]:
            yield id, storage, self.definitions[pointer][1][1]

    def _bindings(self) -> Iterator[Binding]:
        for id, storage, kind in self._variables():
            if (number := self._decoration(id, Decoration.BINDING)) is None:
                continue
            is_buffer = storage in (Storage.UNIFORM, Storage.STORAGE_BUFFER)
            if not is_buffer or self.definitions[kind][0] != Op.TYPE_STRUCT:
                raise FormatError(
                    f"binding {number} is not a single buffer, which is all that dispatch binds"
                )
            if self._decoration(id, Decoration.DESCRIPTOR_SET):
                raise FormatError(f"binding {number} is not in descriptor set 0, the one that dispatch binds")
            # Before SPIR-V 1.3, a storage buffer is a uniform one with a decoration.
            yield Binding(
                number, storage == Storage.UNIFORM and not self._decoration(kind, Decoration.BUFFER_BLOCK)
            )

    def _push(self) -> Iterator[Scalar]:
        for _, storage, kind in self._variables():
            if storage == Storage.PUSH_CONSTANT:
                for scalar in self._scalars(kind, 0, (kind, 0)):
                    if scalar.place >= 1 << 16:
                        raise FormatError("the shader's push constants are larger than any device takes")
                    yield scalar

    def _scalars(self, kind: int, offset: int, member: tuple[int, int]) -> Iterator[Scalar]:
        """`member` is the innermost one of a structure, which has the layout of any matrix within it."""
        opcode, operands = self.definitions[kind]
        if opcode == Op.TYPE_STRUCT:
            for index, inner in enumerate(operands):
                yield from self._scalars(
                    inner, offset + self.decorations[kind, index, Decoration.OFFSET], (kind, index)
                )
        elif opcode == Op.TYPE_ARRAY:
            stride = max(self.decorations[kind, None, Decoration.ARRAY_STRIDE], 1)
            for index in range(self.definitions[operands[1]][1][1]):
                yield from self._scalars(operands[0], offset + index * stride, member)
        elif opcode in (Op.TYPE_VECTOR, Op.TYPE_MATRIX):
            is_matrix = opcode == Op.TYPE_MATRIX
            element, rows = self.definitions[operands[0]][1] if is_matrix else operands
            code = self._code(element)
            steps = [self.decorations.get((*member, Decoration.MATRIX_STRIDE), 0), Scalar(0, code).nbytes]
            if is_matrix and (*member, Decoration.ROW_MAJOR) in self.decorations:
                steps.reverse()
            for column in range(min(operands[1], 4) if is_matrix else 1):
                for row in range(min(rows, 4)):
                    yield Scalar(offset + column * steps[0] + row * steps[1], code)
        else:
            yield Scalar(offset, self._code(kind))

    def _shared(self) -> Iterator[tuple[Extent, ...]]:
        """It errs low: padding is left out, and so are blocks, which lie over each other."""
        for _, storage, kind in self._variables():
            if storage == Storage.WORKGROUP and not self._decoration(kind, Decoration.BLOCK):
                yield from self._members(kind, ())

    def _members(self, kind: int, counts: tuple[Extent, ...]) -> Iterator[tuple[Extent, ...]]:
        opcode, operands = self.definitions.get(kind, (0, []))
        if opcode == Op.TYPE_STRUCT and operands:
            for inner in operands:
                yield from self._members(inner, counts)
        elif opcode == Op.TYPE_ARRAY:
            yield from self._members(operands[0], (*counts, *self._extents(operands[1:])))
        elif opcode in (Op.TYPE_VECTOR, Op.TYPE_MATRIX):
            yield from self._members(operands[0], (*counts, Extent(operands[1])))
        else:
            is_scalar = opcode in (Op.TYPE_BOOL, Op.TYPE_INT, Op.TYPE_FLOAT)
            yield (*counts, Extent(Scalar(0, self._code(kind)).nbytes if is_scalar else 0))

    def _code(self, kind: int) -> str:
        opcode, operands = self.definitions[kind]
        if opcode == Op.TYPE_FLOAT:
            return {16: "e", 32: "f", 64: "d"}[operands[0]]
        if opcode == Op.TYPE_INT:
            code = {8: "b", 16: "h", 32: "i", 64: "q"}[operands[0]]
            return code if operands[1] else code.upper()
        return {Op.TYPE_BOOL: "?", Op.TYPE_POINTER: "Q"}[Op(opcode)]

    def _constants(self) -> Iterator[Scalar]:
        names = {id: _text(name) for id, *name in self.operands[Op.NAME]}
        for id, (_, operands) in self.definitions.items():
            if (constant_id := self._decoration(id, Decoration.SPEC_ID)) is not None:
                yield Scalar(constant_id, self._code(operands[0]), names.get(id, ""))

    def _local_size(self, entry: int) -> tuple[Extent, ...]:
        """The built-in constant, if there is one, overrides the execution mode."""
        for id, (_, operands) in self.definitions.items():
            if self._decoration(id, Decoration.BUILT_IN) == WORKGROUP_SIZE:
                return self._extents(operands[1:])
        for target, mode, *sizes in self.operands[Op.EXECUTION_MODE] + self.operands[Op.EXECUTION_MODE_ID]:
            if target == entry and mode in (LOCAL_SIZE, LOCAL_SIZE_ID):
                return tuple(map(Extent, sizes)) if mode == LOCAL_SIZE else self._extents(sizes)
        raise FormatError("the shader has no work group size")

    def _extents(self, ids: list[int]) -> tuple[Extent, ...]:
        """A size that the shader computes from other constants is not known here, and counts as 1."""
        return tuple(
            Extent(
                self.definitions[id][1][1] if id in self.definitions else 1,
                self._decoration(id, Decoration.SPEC_ID),
            )
            for id in ids
        )
