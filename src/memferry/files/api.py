"""`read`, `write`, `load`, `save` and `inspect`.

A path is text, a Path or a URI. `filesystem` is pyarrow's or fsspec's.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from memferry.arrays.dtypes import DType
from memferry.arrays.frameworks.base import BYTE
from memferry.arrays.view import describe
from memferry.files import checkpoints, loading, moving, npy, saving
from memferry.files.catalogs import open_catalog
from memferry.files.checkpoints import Checkpoint
from memferry.files.collector import CollectorPaused
from memferry.files.layout import shapes_and_dtypes
from memferry.files.locations import PathLike
from memferry.files.places import Place
from memferry.files.progress import ProgressOption
from memferry.sizes import LARGEST, Size, parse_size
from memferry.system.guards import Guarded
from memferry.system.profiling import profiled
from memferry.transfer.handle import Transfer


@dataclass(frozen=True)
class Contents:
    """What `load` would find. The shapes and dtypes are by name."""

    format: str  # "npy" or "safetensors"
    names: list[str]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, DType]
    nbytes: int
    metadata: dict[str, Any]


def inspect(path: PathLike, *, filesystem: Any = None) -> Contents:
    """The names, shapes, dtypes and metadata of whatever `load` takes. This uses no device."""
    checkpoint = Checkpoint.of(open_catalog(Place.of(path, filesystem)))
    catalog = checkpoint.catalog
    return Contents(
        catalog.format, list(catalog.arrays), *shapes_and_dtypes(catalog.arrays), checkpoint.metadata
    )


@profiled
def load(
    path: PathLike,
    device: Any = None,
    *,
    names: str | Iterable[str] | None = None,
    out: Any = None,
    framework: str | None = None,
    progress: ProgressOption = None,
    filesystem: Any = None,
) -> Any:
    """Load a .npy file, a .safetensors file, or a model's folder or index. On return the bytes are there.

    The result is an array, a dict of arrays, or the tree that `save` was given. With `names` it is a dict of
    just those: arrays, or entries at the top of a saved tree.

    `out` is an array or a tree, such as `model.state_dict()`, to fill in place, wherever its arrays are. It
    is returned, unless the file has plain values too: then the result is the file's tree, with those arrays.

    `progress` is True for a bar, or a function to call with the bytes done and the total.
    """
    _refuse_framework_with(out, framework)
    wanted = None if names is None else dict.fromkeys([names] if isinstance(names, str) else names)
    checkpoint = Checkpoint.of(open_catalog(Place.of(path, filesystem), wanted))
    selection = checkpoint.select(None if wanted is None else list(wanted))
    if out is None:
        return loading.load_new(checkpoint, selection, device, framework, progress)
    return loading.load_into(checkpoint, selection, out, wanted is not None, progress)


@profiled
def save(
    path: PathLike,
    data: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    wait: bool = True,
    filesystem: Any = None,
) -> Transfer | None:
    """Save one array as .npy, or any tree of arrays and plain values as .safetensors, as the suffix says.

    The file is replaced atomically, and is on the disk on return. With `wait=False` this copies the data to
    host memory and returns a `Transfer`; the data may be changed at once.
    """
    place = Place.of(path, filesystem)
    name = os.path.basename(place.path).lower()
    if name.endswith(".safetensors"):
        with Guarded(CollectorPaused()):
            layout = checkpoints.lay_out(data, metadata)
    elif not name.endswith(".npy"):
        raise ValueError(f"{place.path} must end in .safetensors or .npy; for raw bytes, use mf.write()")
    elif metadata:
        raise ValueError(f"{place.path} cannot hold metadata; save it as .safetensors")
    else:
        layout = npy.lay_out(moving.view_of(data, f"the data for {place.path}"))
    return saving.replace(place, layout, wait)


@profiled
def read(
    path: PathLike,
    device: Any = None,
    *,
    offset: Size = 0,
    nbytes: Size | None = None,
    out: Any = None,
    framework: str | None = None,
    progress: ProgressOption = None,
    filesystem: Any = None,
) -> Any:
    """Read a range of a file into a new array of bytes, or into `out` in row order, and return that.

    Left out, `nbytes` is the size of `out`, or else the rest of the file. A range past the end is an error.
    """
    _refuse_framework_with(out, framework)
    file = Place.of(path, filesystem).open()
    start = parse_size(offset, file.size)
    file.require(start, "the bytes before the offset")
    target = None if out is None else moving.view_of(out, "out=")
    usual_bytes = file.size - start if target is None else target.nbytes
    count = usual_bytes if nbytes is None else parse_size(nbytes, file.size)
    if target is not None and count != target.nbytes:
        raise ValueError(f"nbytes is {count:,}, but out= has {target.nbytes:,} bytes; pass a slice of it")
    file.require(start + count, "the range")
    shape, dtype = ((count,), BYTE) if target is None else (target.shape, target.dtype)
    source = describe(start, shape, None, dtype, None)
    source.file = file.handle
    work: Callable[[moving.Advance | None], Any]
    if target is None:
        work = partial(loading.fetch, [source], loading.home_for(device, framework), framework)
    else:
        targets = [moving.writable_pair(target, source)[0]]
        moving.mark_written(targets)
        work = partial(loading.fill, targets, [source])
    made: Any = loading.reading(file.name, [file], [source], progress, work, whole=False)
    return made[0] if target is None else out


@profiled
def write(
    path: PathLike, data: Any, *, offset: Size | None = None, wait: bool = True, filesystem: Any = None
) -> Transfer | None:
    """Write an array's bytes, in row order, as a whole file in the way of `save`.

    With `offset`, they go into the file in place, which is created if need be, and are not flushed.
    """
    place, source = Place.of(path, filesystem), moving.view_of(data, "the data to write")
    if offset is None:
        return saving.replace(place, saving.raw_layout(source), wait)
    if not wait:
        raise ValueError("wait=False is for whole files, so it cannot go with offset=")
    if str(offset).endswith("%") or (start := parse_size(offset, 0)) >= LARGEST:
        raise ValueError(f"{offset!r} is no offset to write at")
    saving.write_in_place(place, saving.raw_layout(source, start))
    return None


def _refuse_framework_with(out: Any, framework: str | None) -> None:
    if out is not None and framework is not None:
        raise ValueError("framework= is for new arrays, so it cannot go with out=")
