"""Anonymous memory straight from the kernel, on huge pages where it grants them."""

import os

import cython
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.string import memset
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.pages import HUGE_PAGE_BYTES, PAGE_BYTES
from cython.cimports.posix import mman

from memferry.system.lanes import Task


def map_pages(nbytes: int) -> int:
    """Fresh, untouched memory, or 0."""
    nbytes = native.round_up(nbytes, native.getpagesize())
    spare = HUGE_PAGE_BYTES if nbytes >= HUGE_PAGE_BYTES else 0
    protection = mman.PROT_READ | mman.PROT_WRITE
    mapping = mman.mmap(cython.NULL, nbytes + spare, protection, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
    if mapping == mman.MAP_FAILED:
        return 0
    start = cython.cast(uintptr_t, mapping)
    if not spare:
        return start
    aligned = native.round_up(start, HUGE_PAGE_BYTES)
    if aligned > start:
        mman.munmap(mapping, aligned - start)
    mman.munmap(cython.cast(cython.p_void, aligned + nbytes), start + spare - aligned)
    mman.madvise(cython.cast(cython.p_void, aligned), nbytes, mman.MADV_HUGEPAGE)
    return aligned


def unmap_pages(address: int, nbytes: int) -> None:
    mman.munmap(cython.cast(cython.p_void, address), nbytes)


def hide_from_children(address: int, nbytes: int) -> None:
    """Leave the pages out of forked children, as `fork` copies pinned pages at once."""
    mman.madvise(cython.cast(cython.p_void, address), nbytes, mman.MADV_DONTFORK)


class _Toucher(Task):
    start: cython.p_char
    nbytes: int

    def released_pieces(self) -> int:
        return (self.nbytes + HUGE_PAGE_BYTES - 1) // HUGE_PAGE_BYTES

    def run_piece(self, piece: int) -> None:
        offset = piece * HUGE_PAGE_BYTES
        end = min(offset + HUGE_PAGE_BYTES, self.nbytes)
        while offset < end:
            self.start[offset] = 0
            offset += PAGE_BYTES


toucher = cython.declare(_Toucher, _Toucher())
toucher_mutex = cython.declare(native.pthread_mutex_t)


def touch_pages(address: int, nbytes: int) -> None:
    """Fault in a fresh mapping on all lanes. Left to the driver, the faults would stall every launch."""
    native.lock(cython.address(toucher_mutex))
    toucher.start = cython.cast(cython.p_char, address)
    toucher.nbytes = nbytes
    toucher.cursor = 0
    if nbytes > HUGE_PAGE_BYTES:
        toucher.post(False)
    toucher.complete()
    native.unlock(cython.address(toucher_mutex))


def _forget_parent_task() -> None:
    global toucher
    toucher = _Toucher()
    memset(cython.address(toucher_mutex), 0, cython.sizeof(toucher_mutex))


os.register_at_fork(after_in_child=_forget_parent_task)
