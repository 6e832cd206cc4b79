"""Putting a new file in the place of an old one, in a pyarrow file system."""

import errno
import glob
import os
from contextlib import suppress
from typing import Any

from memferry.files.replacing import temporary_name

# An object appears there only once it is complete. Moving one is a copy, which S3 refuses past 5 GiB.
ATOMIC_STORES = ("s3", "gcs")


def replace(filesystem: Any, path: str, content: Any) -> None:
    from pyarrow.fs import FileType

    store = filesystem
    while store.type_name == "subtree":
        store = store.base_fs
    is_atomic = store.type_name in ATOMIC_STORES
    # fsspec would move the new file into the folder.
    if not is_atomic and filesystem.get_file_info(path).type == FileType.Directory:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    try:
        (_upload if is_atomic else _upload_and_move)(filesystem, path, content)
    except Exception as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _upload(filesystem: Any, path: str, content: Any) -> None:
    """`content` goes in one write: pyarrow commits a stream that is dropped, however little it holds."""
    import pyarrow

    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(pyarrow.py_buffer(content))


def _upload_and_move(filesystem: Any, path: str, content: Any) -> None:
    temporary = os.path.join(os.path.dirname(path), temporary_name())
    # fsspec takes a name such as "run[1]" for a pattern, except in its calls for single files.
    fsspec = getattr(getattr(filesystem, "handler", None), "fs", None) if glob.has_magic(temporary) else None
    delete = filesystem.delete_file if fsspec is None else fsspec.rm_file
    try:
        _upload(filesystem, temporary, content)
        if fsspec is None:
            filesystem.move(temporary, path)
        else:
            fsspec.cp_file(temporary, path)
            delete(temporary)
    except Exception:
        with suppress(Exception):
            delete(temporary)
        raise
