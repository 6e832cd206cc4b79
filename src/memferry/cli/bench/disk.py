"""The bare disk, and the page cache."""

import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from memferry.cli.bench.measure import random_bytes
from memferry.sizes import MiB

DISK_THREADS = 16
DISK_BLOCK_BYTES = 4 * MiB


def flush(path: Path, with_name: bool = True) -> None:
    """Make a new file durable: its bytes, and its name."""
    for part in (path, path.parent) if with_name else (path,):
        descriptor = os.open(part, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Disk:
    """Many threads that read or write one file, each through a block of host memory."""

    def __init__(self, folder: Path) -> None:
        self._memory = mmap.mmap(-1, DISK_THREADS * DISK_BLOCK_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory[:] = random_bytes(len(self._memory)).tobytes()
        self.modes = {"cached": 0}
        try:
            os.close(os.open(folder / "direct", os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
            self.modes["direct"] = os.O_DIRECT
        except OSError:
            pass

    def read(self, path: Path, flags: int) -> None:
        descriptor = os.open(path, os.O_RDONLY | flags)
        self._in_parallel(path.stat().st_size, lambda block, offset: os.preadv(descriptor, [block], offset))
        os.close(descriptor)

    def write(self, path: Path, flags: int, nbytes: int) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
        os.posix_fallocate(descriptor, 0, nbytes)
        self._in_parallel(nbytes, partial(os.pwrite, descriptor))
        os.close(descriptor)
        flush(path)

    def _in_parallel(self, nbytes: int, access: Callable[[memoryview, int], object]) -> None:
        offsets = itertools.count(0, DISK_BLOCK_BYTES)

        def work(thread: int) -> None:
            block = memoryview(self._memory)[thread * DISK_BLOCK_BYTES :][:DISK_BLOCK_BYTES]
            while (offset := next(offsets)) < nbytes:
                access(block[: -(-(nbytes - offset) // mmap.PAGESIZE) * mmap.PAGESIZE], offset)

        with ThreadPoolExecutor(DISK_THREADS) as pool:
            list(pool.map(work, range(DISK_THREADS)))
