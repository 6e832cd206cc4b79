"""What the formats have in common: where a file's arrays lie."""

from dataclasses import dataclass, field
from typing import Any

import cython

from memferry.arrays.dtypes import native
from memferry.arrays.view import View
from memferry.files.sources import Source
from memferry.sizes import LARGEST, MOST_DIMENSIONS

LONE_NAME = "array"  # of an array that was saved by itself
MOST_LISTED = 20


@dataclass
class Catalog:
    """The arrays of a file or a folder that is open for reading."""

    name: str
    format: str
    files: list[Source]
    arrays: dict[str, View]
    metadata: dict[str, Any] = field(default_factory=dict)
    has_our_header: bool = False  # no other library has rewritten it


@dataclass
class Layout:
    """A file that is to be written: the header, then the arrays, with no gap."""

    header: bytes
    sources: list[View]
    places: list[View]  # their addresses are offsets in the file

    @property
    def nbytes(self) -> int:
        return self.places[-1].high if self.places else len(self.header)


def shapes_and_dtypes(arrays: dict[str, View]) -> tuple[dict[str, Any], dict[str, Any], int]:
    """As they are once loaded, and the bytes of all."""
    view = cython.declare(View)
    nbytes = cython.declare(object, 0)
    shapes, dtypes = {}, {}
    for name, view in arrays.items():
        shapes[name], dtypes[name] = view.shape, native(view.dtype) if view.swap_unit else view.dtype
        nbytes += view.nbytes
    return shapes, dtypes, nbytes


def check_shape(shape: Any, itemsize: int) -> int:
    """Raise ValueError unless an array could have this shape, which comes from a file."""
    if type(shape) not in (list, tuple) or len(shape) > MOST_DIMENSIONS:
        raise ValueError(f"its shape is not a list of at most {MOST_DIMENSIONS} sizes")
    extent = cython.declare(object, itemsize)
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError(f"its shape {brief(shape)} has a size that is negative or no whole number")
        extent *= size or 1  # an empty array has strides too
        if extent >= LARGEST:
            raise ValueError(f"its shape {brief(shape)} is too large for any memory")
    return 0


def brief(value: object) -> str:
    """A file can make a message as long as it likes."""
    try:
        text = str(value)
    except RecursionError:
        return "(nested too deeply to show)"
    return text if len(text) <= 200 else f"{text[:200]}..."


def listed(items: list[str]) -> str:
    rest = f" and {len(items) - MOST_LISTED:,} more" if len(items) > MOST_LISTED else ""
    return ", ".join(items[:MOST_LISTED]) + rest
