"""The safetensors format: a length, a JSON header, then the tensors with no gap.

Its library tells no offsets, and maps the file, which kills the process if that shrinks. So the header is
read here, by the library's rules.
"""

import json
import math
from collections import Counter
from functools import cache
from json.encoder import encode_basestring
from typing import Any

import cython
import numpy as np
from cython.cimports.memferry.arrays.view import describe
from cython.cimports.memferry.files.header_scan import scan_entries
from cython.cimports.memferry.files.layout import check_shape

from memferry.arrays import dtypes
from memferry.arrays.view import View
from memferry.errors import FormatError
from memferry.files.collector import paused_for
from memferry.files.layout import Catalog, Layout, brief
from memferry.files.sources import Source

LENGTH_BYTES = 8
LONGEST_HEADER_BYTES = 100_000_000  # as in the library
SHORTEST_ENTRY_BYTES = 50
METADATA = "__metadata__"
METADATA_OPENING = f'{{"{METADATA}":'.encode()
DATA_ALIGNMENT = 64
OUR_PADDING = b" " * 8  # the library pads with 7 spaces at most

NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {name: code for code, name in NAMES.items()}
# Types of less than a byte stay packed: in pairs as PyTorch has them, else as plain bytes.
FLOAT4_PAIR = np.dtype([("float4_e2m1fn_x2", "V1")])
PACKED = {"F4": (4, FLOAT4_PAIR), "F6_E2M3": (6, np.dtype(np.uint8)), "F6_E3M2": (6, np.dtype(np.uint8))}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The format forbids them, as readers would differ in what they load. In metadata they do no harm."""
    members = dict(pairs)
    if len(members) < len(pairs) and set(map(type, members.values())) != {str}:
        ((key, _),) = Counter([key for key, _ in pairs]).most_common(1)
        raise ValueError(f"it repeats the key {key!r}")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_catalog(file: Source) -> Catalog:
    header_bytes = int.from_bytes(file.read(0, LENGTH_BYTES, "the header"), "little")
    text = file.read_header(LENGTH_BYTES, header_bytes, LONGEST_HEADER_BYTES)
    with paused_for(header_bytes // SHORTEST_ENTRY_BYTES):
        metadata, arrays = _scan(file, text) or _parse(file, text)
    metadata = {} if metadata is None else metadata
    if type(metadata) is not dict or (metadata and set(map(type, metadata.values())) != {str}):
        raise FormatError(f"{file.name} has a damaged header: its metadata is not a mapping to text")
    _check_coverage(file, arrays, LENGTH_BYTES + header_bytes)
    return Catalog(file.name, "safetensors", [file], arrays, metadata, text.endswith(OUR_PADDING))


def _scan(file: Source, text: bytes) -> tuple[Any, dict[str, View]] | None:
    """What `_parse` gives, in a fifth of the time, or None if the header is unusual in any way."""
    metadata, position, data_start = None, 1, LENGTH_BYTES + len(text)
    try:
        if text.startswith(METADATA_OPENING):
            decoded = text.decode()
            metadata, end = _DECODER.raw_decode(decoded, len(METADATA_OPENING))
            position = len(decoded[:end].encode()) + 1
        if text[position - 1 : position] != (b"{" if position == 1 else b","):
            return None
        arrays = scan_entries(text, position, data_start, file.size - data_start, _view_of_type, file.handle)
    except (ValueError, RecursionError):
        return None
    return None if arrays is None or METADATA in arrays else (metadata, arrays)


def _parse(file: Source, text: bytes) -> tuple[Any, dict[str, View]]:
    try:
        header = _DECODER.decode(text.decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.name} has a damaged header: {brief(error)}") from error
    if type(header) is not dict:
        raise FormatError(f"{file.name} has a damaged header: it is no JSON object")
    metadata = header.pop(METADATA, None)
    data_start, handle, arrays = LENGTH_BYTES + len(text), file.handle, {}
    for name, entry in header.items():
        try:
            model = _view_of_entry(entry, handle)
            start = _start_of(entry.get("data_offsets"), model.nbytes, file.size - data_start)
        except ValueError as error:
            raise FormatError(f"{file.name} cannot hold tensor {brief(name)!r}: {error}") from None
        arrays[name] = model.moved_to(data_start + start)
    return metadata, arrays


def _view_of_entry(entry: Any, handle: Any) -> View:
    try:
        return _view_of_type(entry["dtype"], entry["shape"], handle)
    except (KeyError, TypeError):
        raise ValueError("its entry needs a dtype and a shape") from None


@cache
def _dtype_of(code: str) -> Any:
    return dtypes.by_name(NAMES[code])


def _view_of_type(code: Any, shape: Any, handle: Any) -> View:
    """An array of an entry's dtype and shape, at the start of a file."""
    dtype = _dtype_of(code) if code in NAMES else None
    if dtype is None and code not in PACKED:
        raise ValueError(f"its dtype {brief(code)} is unknown")
    check_shape(shape, 1 if dtype is None else dtype.itemsize)
    if dtype is None:
        bits, dtype = PACKED[code]
        shape = _packed_shape(shape, bits)
    view = describe(0, tuple(shape), None, dtype, None)
    view.file = handle
    return view


def _start_of(offsets: Any, nbytes: int, data_bytes: int) -> int:
    start, end = offsets if type(offsets) is list and len(offsets) == 2 else (None, None)
    if type(start) is not int or type(end) is not int or not 0 <= start <= end:
        raise ValueError(f"its offsets {brief(offsets)} are no range of bytes")
    if end > data_bytes:
        raise ValueError(f"its offsets pass the end, at {brief(end)} of {data_bytes} bytes; is it cut short?")
    if end - start != nbytes:
        raise ValueError(f"its shape and dtype take {nbytes:,} bytes, but its offsets span {end - start:,}")
    return start


def _packed_shape(shape: list[int], bits: int) -> tuple[int, ...]:
    """The last axis counts bytes. If a row does not end with one, there is just that axis."""
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    if math.prod(shape) * bits % 8:
        raise ValueError("its elements do not fill whole bytes")
    return (math.prod(shape) * bits // 8,)


def _extent(item: tuple[str, View]) -> tuple[int, int]:
    return item[1].low, item[1].high


def _check_coverage(file: Source, arrays: dict[str, View], data_start: int) -> int:
    """Each byte of the data belongs to exactly one tensor."""
    view = cython.declare(View)
    end = cython.declare(cython.size_t, data_start)
    for view in arrays.values():  # most headers are in the file's order, and need no sorting
        if view.low != end:
            break
        end = view.high
    else:
        if end == file.size:
            return 0
    end, previous = data_start, None
    for name, view in sorted(arrays.items(), key=_extent):
        if view.low < end:
            raise FormatError(f"{file.name} is damaged: tensors {previous!r} and {name!r} overlap")
        if view.low > end:
            raise FormatError(f"{file.name} is damaged: the bytes before {name!r} belong to no tensor")
        end, previous = view.high, name
    if end != file.size:
        raise FormatError(f"{file.name} is damaged: its last {file.size - end:,} bytes belong to no tensor")
    return 0


@cache
def _stored_type(dtype: Any) -> tuple[str | None, Any]:
    return ("F4", dtype) if dtype == FLOAT4_PAIR else (CODES.get(dtype.name), dtypes.native(dtype))


def lay_out(arrays: dict[str, View], metadata: dict[str, str]) -> Layout:
    """The header keeps the order of `arrays`."""
    source = cython.declare(View)
    place = cython.declare(View)
    # Wide types come first, which aligns every tensor. Those from a device lie together, for direct writes.
    groups: dict[tuple[int, bool], list[str]] = {}
    for name, source in arrays.items():
        groups.setdefault((-source.itemsize, source.device is None), []).append(name)
    names = [name for key in sorted(groups) for name in groups[key]]
    entries = dict.fromkeys(arrays, "")
    end = cython.declare(cython.size_t, 0)
    for name in names:
        source = arrays[name]
        code, shape = _stored_type(source.dtype)[0], list(source.shape)
        if code is None or (code == "F4" and not shape):
            raise TypeError(f"cannot save {name!r}: safetensors has no type for its dtype, {source.dtype}")
        if code == "F4":
            shape[-1] *= 2
        start, end = end, end + source.nbytes
        entries[name] = (
            f'{encode_basestring(name)}:{{"dtype":"{code}","shape":{shape},"data_offsets":[{start},{end}]}}'
        )
    header = _header(list(entries.values()), metadata)
    sources, places, end = [arrays[name] for name in names], [], len(header)
    for source in sources:
        place = describe(end, source.shape, None, _stored_type(source.dtype)[1], None)
        places.append(place)
        end = place.high
    return Layout(header, sources, places)


def _header(entries: list[str], metadata: dict[str, str]) -> bytes:
    if metadata:
        entries.insert(0, f'"{METADATA}":{json.dumps(metadata, ensure_ascii=False)}')
    try:
        text = f"{{{','.join(entries)}}}".encode() + OUR_PADDING
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end + 30]
        raise ValueError(f"cannot save a name or metadata that is not valid Unicode: {around!r}") from None
    text += b" " * (-(LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    if len(text) > LONGEST_HEADER_BYTES:
        raise ValueError(
            f"the names and plain values take {len(text):,} bytes, and the limit is "
            f"{LONGEST_HEADER_BYTES:,}; save long lists and bytes as arrays"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
