"""Writing a layout to its place: now, or from a snapshot in the background."""

import errno
import os
from functools import partial

from memferry.arrays.view import View, describe
from memferry.files import background, moving, uploading
from memferry.files.layout import Layout
from memferry.files.places import Place
from memferry.files.replacing import replacing
from memferry.files.sources import DIRECT_FROM_BYTES, open_regular
from memferry.sizes import KiB
from memferry.transfer.handle import Transfer, transfer_of
from memferry.transfer.open_file import OpenFile

RESERVED_FROM_BYTES = 128 * KiB  # a smaller file is written by one thread, and at once


def raw_layout(source: View, offset: int = 0) -> Layout:
    """An array's bytes in row order, and nothing else."""
    return Layout(b"", [source], [describe(offset, source.shape, None, source.dtype, None)])


def replace(place: Place, layout: Layout, wait: bool) -> Transfer | None:
    if not place.path:
        raise FileNotFoundError(errno.ENOENT, "The path is empty")
    if place.path.endswith("/"):  # which the key would drop
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), place.path)
    if place.filesystem is None and wait:
        place.wait_for_saves()
        _replace_locally(place.key() if os.path.islink(place.path) else place.path, layout)
        return None
    key = place.key()
    background.make_room(layout.nbytes)
    image = moving.snapshot(layout.header, layout.places, layout.sources, layout.nbytes)
    if place.filesystem is None:
        work = partial(_replace_locally, key, raw_layout(image))
    else:
        work = partial(uploading.replace, place.filesystem, place.path, image.owner)
    # Even if the caller waits, a thread writes a remote file: Ctrl-C would commit the part written so far.
    transfer = transfer_of(background.start(key, work, place.path))
    return transfer.result() if wait else transfer


def _replace_locally(path: str, layout: Layout) -> None:
    with replacing(path) as file:
        if layout.nbytes >= RESERVED_FROM_BYTES:
            file.reserve(layout.nbytes)
        if sum(source.nbytes for source in layout.sources if source.device is not None) >= DIRECT_FROM_BYTES:
            file.bypass_cache(os.O_WRONLY)
        _write(file, layout)


def write_in_place(place: Place, layout: Layout) -> None:
    if place.filesystem is not None:
        raise ValueError(f"{place.path} is remote, so it can be written only as a whole; leave offset= out")
    place.wait_for_saves()
    _write(open_regular(place.path, os.O_WRONLY | os.O_CREAT)[0], layout)


def _write(file: OpenFile, layout: Layout) -> None:
    header = moving.view_of(layout.header, "a header")
    for place in layout.places:
        place.file = file
    moving.copy_views([file.view(0, header.shape, header.dtype), *layout.places], [header, *layout.sources])
