"""Files that are open for reading, on the local disk or in a pyarrow file system."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from typing import Any

from memferry.errors import FormatError
from memferry.sizes import KiB, MiB
from memferry.system.limits import local_ranks
from memferry.transfer.open_file import OpenFile, open_file

DIRECT_FROM_BYTES = 64 * MiB
CACHE_SAMPLES = 8
HEAD_BYTES = 4 * KiB


class Source(ABC):
    name: str
    size: int
    _head = b""

    @property
    def handle(self) -> Any:
        """What its views have as their `file`."""
        return self

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise FormatError(
                f"{self.name} is cut short or damaged: {what} would end at byte {end:,}, "
                f"but the file has {self.size:,}"
            )

    def read_head(self) -> bytes:
        """The first bytes. They are kept, so that the parts of a short header take no further calls."""
        self._head = self.read(0, min(self.size, HEAD_BYTES), "the header")
        return self._head

    def read(self, offset: int, nbytes: int, what: str) -> bytes:
        if offset + nbytes <= len(self._head):
            return self._head[offset : offset + nbytes]
        self.require(offset + nbytes, what)
        data = self._read_at(offset, nbytes) if nbytes else b""
        if len(data) != nbytes:
            raise FormatError(f"{self.name} ends before {what}: it was cut short or changed")
        return data

    def read_header(self, offset: int, nbytes: int, limit: int) -> bytes:
        if nbytes > limit:
            raise FormatError(f"{self.name} has a header of {nbytes:,} bytes; the limit is {limit:,}")
        return self.read(offset, nbytes, "the header")

    def check_unchanged(self) -> None:
        """Raise if the file was written since it was opened: what was read could be part old, part new."""
        if self._has_changed():
            raise FormatError(f"{self.name} was changed while it was being read")

    @abstractmethod
    def _read_at(self, offset: int, nbytes: int) -> bytes: ...

    @abstractmethod
    def _has_changed(self) -> bool: ...


def require_regular(status: os.stat_result, name: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        raise OSError(errno.EINVAL, "Not a regular file", name)


def open_regular(path: str, flags: int) -> tuple[OpenFile, os.stat_result]:
    # Without O_NONBLOCK, opening a pipe would wait for its other end.
    file = open_file(path, flags | os.O_NONBLOCK, path)
    status = os.fstat(file.descriptor)
    require_regular(status, path)
    os.set_blocking(file.descriptor, True)
    return file, status


class LocalFile(Source):
    def __init__(self, path: str) -> None:
        self._file, status = open_regular(path, os.O_RDONLY)
        self.name, self.size, self._modified_ns = path, status.st_size, status.st_mtime_ns

    @property
    def handle(self) -> OpenFile:
        return self._file

    def _read_at(self, offset: int, nbytes: int) -> bytes:
        return os.pread(self._file.descriptor, nbytes, offset)

    def _has_changed(self) -> bool:
        status = os.fstat(self._file.descriptor)
        return (status.st_size, status.st_mtime_ns) != (self.size, self._modified_ns)

    def expect(self, nbytes: int, low: int, high: int) -> None:
        """Prepare to read `nbytes` that lie between two offsets.

        A cold range is read past the page cache, which is quicker. Asking for the samples brings them into
        the cache, so a range that is wanted again is read through it, and stays there. Several ranks will
        want the same bytes at once, so they always share them through the cache.
        """
        if nbytes >= DIRECT_FROM_BYTES and self._is_cold(low, high) and local_ranks() == 1:
            self.handle.bypass_cache(os.O_RDONLY)

    def _is_cold(self, low: int, high: int) -> bool:
        step = (high - low) // CACHE_SAMPLES
        misses = sum(map(self.handle.misses_cache, range(low + step // 2, high, step)))
        return misses >= CACHE_SAMPLES - 1  # the first may have come in with the header


class RemoteFile(Source):
    """Threads may share it."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self.name = filesystem, path
        self._version = self._current_version()
        self._file = filesystem.open_input_file(path)
        self.size = self._file.size()

    def _current_version(self) -> tuple[int | None, int | None]:
        info = self._filesystem.get_file_info(self.name)
        return info.size, info.mtime_ns

    def _read_at(self, offset: int, nbytes: int) -> bytes:
        try:
            return self._file.read_at(nbytes, offset)
        except OSError as error:
            raise OSError(f"cannot read {self.name}: {error}") from error

    def _has_changed(self) -> bool:
        return self._current_version() != self._version
