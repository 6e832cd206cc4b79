"""Reading a trace file of either kind."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memferry.errors import FormatError
from memferry.memory.trace_format import ALLOCATE, HEADER, MAGIC, RECORD, TEXT, TEXT_RECORD, VERSION
from memferry.traces.rmm_log import parse_rmm_log
from memferry.traces.trace import LARGEST_BLOCK_BYTES, History, Trace


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """A memferry trace or an RMM CSV log, up to the cut if it has one. Raises `FormatError` for others."""
    content = Path(path).read_bytes()
    try:
        if not content:
            raise FormatError("the file is empty")
        parse = _parse_ours if MAGIC.startswith(content[: len(MAGIC)]) else parse_rmm_log
        return Trace(os.fspath(path), *parse(content))
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None


def printable(text: str) -> str:
    """Control characters in a name could drive a terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def _parse_ours(content: bytes) -> tuple[list[History], bool]:
    if len(content) < HEADER.size:
        raise FormatError("the trace ends within its header")
    version = HEADER.unpack_from(content)[1]
    if version != VERSION:
        raise FormatError(f"the trace has format version {version}, and this memferry reads {VERSION}")
    # A machine that loses power can leave zeros in place of a file's end.
    count = min(-(-len(content.rstrip(b"\0")) // RECORD.itemsize), len(content) // RECORD.itemsize)
    records = np.frombuffer(content, RECORD, count)[1:]
    actions = records["action"]
    names = _names(records[actions == TEXT].view(TEXT_RECORD))
    _require_sound(records, names)
    histories, seen = [], Counter[str]()
    for resource in np.unique(records["resource"][actions != TEXT]).tolist():
        name = names[resource]
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name} #{seen[name]}"
        histories.append(
            History(label, records[(actions != TEXT) & (records["resource"] == resource)], names)
        )
    return histories, count * RECORD.itemsize < len(content)


def _names(texts: NDArray[Any]) -> dict[int, str]:
    pieces = defaultdict(list)
    for _, number, piece in texts.tolist():
        pieces[number].append(piece)
    return {number: printable(b"".join(parts).decode(errors="replace")) for number, parts in pieces.items()}


def _require_sound(records: NDArray[Any], names: dict[int, str]) -> None:
    actions = records["action"]
    faults = {
        "an unknown action": (actions < ALLOCATE) | (actions > TEXT),
        "an unknown resource": ~np.isin(records["resource"], list(names)),
        "an impossible size": (actions == ALLOCATE)
        & (np.maximum(records["nbytes"], records["slab_bytes"]) > LARGEST_BLOCK_BYTES),
    }
    for fault, found in faults.items():
        if found.any():
            offset = HEADER.size + int(found.argmax()) * RECORD.itemsize
            raise FormatError(f"the trace is damaged: the record at byte {offset:,} has {fault}")
