"""Where a path leads: to the local disk, which lanes read themselves, or into a pyarrow file system."""

import os
import re
from typing import Any
from urllib.parse import quote

from memferry.errors import import_extra

PathLike = str | bytes | os.PathLike[str]

_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://|file:(?=/)")  # Spark writes file:/data
# Up to the path, the path, and the options: a question mark that no `key=` follows is part of the path.
_URI_PARTS = re.compile(r"(.*?:(?://[^/?]*)?)(.*?)(\?\w+=.*)?", re.DOTALL)


def locate(path: PathLike, filesystem: Any = None) -> tuple[Any, str]:
    """A pyarrow file system, or None for the local disk, and the path within it.

    `filesystem` is pyarrow's or fsspec's, or a URI. Without one, `path` may be a URI.
    """
    name = os.fsdecode(path)
    if filesystem is None and not _URI.match(name):
        return None, os.path.expanduser(name) if name.startswith("~") else name
    arrow = import_extra("pyarrow.fs", "parquet")
    if filesystem is None:
        filesystem, name = arrow.FileSystem.from_uri(_escaped(name))
    elif isinstance(filesystem, str):
        inner, prefix = arrow.FileSystem.from_uri(_escaped(filesystem))
        filesystem = arrow.SubTreeFileSystem(prefix, inner) if prefix.strip("/") else inner
    elif isinstance(filesystem, arrow.FileSystem):
        name = _URI.sub("", name, count=1) if _URI.match(name) else name
    elif hasattr(filesystem, "_strip_protocol"):  # fsspec's documented way to a path within a file system
        name = filesystem._strip_protocol(name)
        is_local = type(filesystem).__name__ == "LocalFileSystem"
        filesystem = None if is_local else arrow.PyFileSystem(arrow.FSSpecHandler(filesystem))
    else:
        raise TypeError(f"filesystem must be pyarrow's or fsspec's, not {type(filesystem).__name__}")
    return None if isinstance(filesystem, arrow.LocalFileSystem) else filesystem, name


def _escaped(uri: str) -> str:
    """pyarrow would end the path at a `?` or a `#`, and refuses a glob's brackets."""
    parts = _URI_PARTS.fullmatch(uri)
    if parts is None or uri.startswith(("fsspec+", "hf:")):  # these go to fsspec as they are
        return uri
    return parts[1] + quote(parts[2], safe="/%:=+@&,;") + (parts[3] or "")
