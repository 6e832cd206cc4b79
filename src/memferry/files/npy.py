"""NumPy's .npy format. NumPy itself reads and writes the headers."""

import functools
import io
from typing import Any

from numpy.lib import format as numpy_format

from memferry.arrays.view import View, describe, row_major_strides
from memferry.errors import FormatError
from memferry.files.layout import LONE_NAME, Catalog, Layout, brief, check_shape
from memferry.files.sources import Source
from memferry.sizes import KiB

MAGIC = numpy_format.MAGIC_PREFIX
LONGEST_HEADER_BYTES = 512 * KiB  # it is parsed as Python, which takes time and memory
# By version: the bytes that hold the header's length, and its encoding.
VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}


def read_catalog(file: Source) -> Catalog:
    major, minor = file.read(len(MAGIC), 2, "the header")
    if (major, minor) not in VERSIONS:
        raise FormatError(f"{file.name} is in version {major}.{minor} of the .npy format, which is unknown")
    width, encoding = VERSIONS[major, minor]
    header_bytes = int.from_bytes(file.read(numpy_format.MAGIC_LEN, width, "the header"), "little")
    start = numpy_format.MAGIC_LEN + width
    header = file.read_header(start, header_bytes, LONGEST_HEADER_BYTES)
    try:
        # A record's dtype is not shared, as its names can be changed in place.
        parse = _parse if header_bytes > KiB or b"[" in header else _parse_or_recall
        shape, in_fortran_order, dtype = parse(header.decode(encoding))
        check_shape(shape, dtype.itemsize)
    except Exception as error:  # NumPy lets through whatever Python's parser raises
        raise FormatError(f"{file.name} has a damaged header: {brief(error)}") from error
    if dtype.hasobject:
        raise FormatError(
            f"{file.name} holds pickled Python objects, which could run code and are never loaded"
        )
    if dtype.subdtype or not dtype.itemsize:
        raise FormatError(f"{file.name} has dtype {brief(dtype)}, which is not a plain type of fixed size")
    strides = _fortran_strides(shape, dtype.itemsize) if in_fortran_order else None
    view = describe(start + header_bytes, shape, strides, dtype, None)
    view.file = file.handle
    file.require(view.high, f"its array of shape {shape}")
    return Catalog(file.name, "npy", [file], {LONE_NAME: view})


def _parse(header: str) -> Any:
    """NumPy has no public reader for version 3, which with its characters escaped is version 2."""
    escaped = header.encode("latin1", "backslashreplace")
    stream = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
    return numpy_format.read_array_header_2_0(stream, max_header_size=len(escaped))


# A folder of samples repeats a few headers, and parsing one takes as long as the rest of a small load.
_parse_or_recall = functools.lru_cache(maxsize=256)(_parse)


def _fortran_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return row_major_strides(shape[::-1], itemsize)[::-1]


class _Escaped(str):
    """A Python literal that NumPy, which calls `repr`, writes as it stands."""

    def __repr__(self) -> str:
        return str(self)


def lay_out(source: View) -> Layout:
    dtype = source.dtype
    descriptor = None if dtype.isbuiltin == 2 else numpy_format.dtype_to_descr(dtype)
    if descriptor is None or not dtype.itemsize or numpy_format.descr_to_dtype(descriptor) != dtype:
        raise TypeError(f"a .npy file cannot hold dtype {dtype}; save it as .safetensors")
    columns = _fortran_strides(source.shape, source.itemsize)
    in_fortran_order = not source.row_major and source.is_laid_out_like(
        describe(0, source.shape, columns, dtype, None)
    )
    fields = {"descr": _Escaped(ascii(descriptor)), "fortran_order": in_fortran_order, "shape": source.shape}
    header = io.BytesIO()
    try:
        numpy_format.write_array_header_1_0(header, fields)
    except ValueError:  # too long for that version
        numpy_format.write_array_header_2_0(header, fields)
    if header.tell() > LONGEST_HEADER_BYTES:
        raise ValueError(f"the dtype needs a header above the limit of {LONGEST_HEADER_BYTES:,} bytes")
    place = describe(header.tell(), source.shape, columns if in_fortran_order else None, dtype, None)
    return Layout(header.getvalue(), [source], [place])
