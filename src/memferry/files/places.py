"""A path together with its file system."""

import os
from typing import Any, NamedTuple

from memferry.files import background
from memferry.files.locations import PathLike, locate
from memferry.files.sources import LocalFile, RemoteFile, Source


class Place(NamedTuple):
    filesystem: Any  # pyarrow's, or None for the local disk
    path: str

    @classmethod
    def of(cls, path: PathLike, filesystem: Any) -> "Place":
        return cls(*locate(path, filesystem))

    def key(self) -> str:
        """Equal for every way to name one file."""
        if self.filesystem is None:
            return os.path.realpath(self.path)
        return f"{self.filesystem.type_name}:/{self.path.strip('/')}".rstrip("/")

    def child(self, name: str) -> "Place":
        return Place(self.filesystem, os.path.join(self.path, name))

    def parent(self) -> "Place":
        return Place(self.filesystem, os.path.dirname(self.path))

    def listing(self) -> list[str]:
        """The names in a folder."""
        if self.filesystem is None:
            return sorted(os.listdir(self.path))
        from pyarrow import fs

        return sorted(info.base_name for info in self.filesystem.get_file_info(fs.FileSelector(self.path)))

    def open_unless_folder(self) -> Source | None:
        if self.filesystem is not None:
            from pyarrow import fs

            self.wait_for_saves()
            if self.filesystem.get_file_info(self.path).type == fs.FileType.Directory:
                return None
        try:
            return self.open()
        except IsADirectoryError:
            return None

    def wait_for_saves(self) -> None:
        if background.is_busy():
            background.wait_for(self.key())

    def open(self) -> Source:
        self.wait_for_saves()
        return LocalFile(self.path) if self.filesystem is None else RemoteFile(self.filesystem, self.path)
