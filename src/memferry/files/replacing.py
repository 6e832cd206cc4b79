"""Putting a new file in the place of an old one, so that one of the two is there, whole, at every moment."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memferry.files.sources import require_regular
from memferry.transfer.open_file import OpenFile, open_file


def temporary_name() -> str:
    return f".memferry-{os.urandom(8).hex()}.tmp"


@contextmanager
def replacing(path: str) -> Iterator[OpenFile]:
    """A new, empty file that is flushed and takes the place of `path` if the block ends with no error.

    `path` itself is no symbolic link, though its folders may be.
    """
    try:
        old = _replaceable(path)
        folder = open_file(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY, path)
        temporary, file = temporary_name(), None
        try:
            file = _create(folder.descriptor, temporary, 0o666 if old is None else 0o600, path)
            yield file
            _commit(file.descriptor, old, folder.descriptor, temporary, path)
        except BaseException:
            _discard(file, folder.descriptor, temporary)
            raise
    except OSError as error:
        if error.errno is not None:
            error.filename = path  # rather than the folder's or the temporary name
        raise


def _replaceable(path: str) -> os.stat_result | None:
    """Renaming would replace a device or a write-protected file without complaint."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return None
    require_regular(old, path)
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return old


def _create(folder: int, temporary: str, mode: int, path: str) -> OpenFile:
    try:
        # A file with no name vanishes even if the process is killed.
        return open_file(".", os.O_WRONLY | os.O_TMPFILE, path, mode, folder)
    except OSError:
        return open_file(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, path, mode, folder)


def _commit(descriptor: int, old: os.stat_result | None, folder: int, temporary: str, path: str) -> None:
    new = os.fstat(descriptor)
    if old is not None:
        _inherit(descriptor, new, old)
    os.fsync(descriptor)
    if not new.st_nlink:
        os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
    os.rename(temporary, os.path.basename(path), src_dir_fd=folder, dst_dir_fd=folder)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that this file system does not flush folders
            raise


def _inherit(descriptor: int, new: os.stat_result, old: os.stat_result) -> None:
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.fchown(descriptor, owner, group)
    with suppress(OSError):  # not every file system has modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _discard(file: OpenFile | None, folder: int, temporary: str) -> None:
    with suppress(OSError):
        os.unlink(temporary, dir_fd=folder)
    with suppress(OSError):
        # The traceback keeps the file open, and with it the disk space. If it has a name, it was committed.
        if file is not None and not os.fstat(file.descriptor).st_nlink:
            os.ftruncate(file.descriptor, 0)
