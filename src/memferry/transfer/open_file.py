"""A local file as one end of a transfer.

Lanes use `pread` and `pwrite`. A mapping would be a tenth quicker, but kills the process if the file shrinks.
"""

import os
from typing import Any

import cython
from cython.cimports.libc import errno
from cython.cimports.memferry.arrays.view import describe
from cython.cimports.memferry.transfer.open_file import ENDED_EARLY
from cython.cimports.posix import unistd

from memferry.arrays.view import View
from memferry.errors import FormatError


@cython.no_gc
@cython.cclass
class OpenFile:
    """Owns a descriptor, which stays open while a view of it or a transfer lives."""

    descriptor: int
    name: str

    def __cinit__(self) -> None:
        self.descriptor = -1

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name

    def __dealloc__(self) -> None:
        if self.descriptor >= 0:
            unistd.close(self.descriptor)

    def view(
        self, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...] | None = None
    ) -> View:
        """A dense array in the file, which `mf.copy` takes beside a device array of the same layout."""
        view = describe(offset, shape, strides, dtype, None)
        view.file = self
        return view


def read_exactly(descriptor: int, target: cython.p_char, nbytes: int, offset: int) -> int:
    done = cython.declare(cython.size_t, 0)
    while done < nbytes:
        count = unistd.pread(descriptor, target + done, nbytes - done, offset + done)
        if count > 0:
            done += count
        elif count == 0:
            return ENDED_EARLY
        elif errno.errno != errno.EINTR:
            return errno.errno
    return 0


def write_exactly(descriptor: int, source: cython.p_char, nbytes: int, offset: int) -> int:
    done = cython.declare(cython.size_t, 0)
    while done < nbytes:
        count = unistd.pwrite(descriptor, source + done, nbytes - done, offset + done)
        if count > 0:
            done += count
        elif count == 0:
            return errno.ENOSPC
        elif errno.errno != errno.EINTR:
            return errno.errno
    return 0


def check_access(failure: int, name: str) -> int:
    if failure == ENDED_EARLY:
        raise FormatError(f"{name} ends before the bytes that were to be read: it was cut short or changed")
    if failure:
        raise OSError(failure, os.strerror(failure), name)
    return 0
