"""The sizes that a staged job is cut to: chunks for the device, pieces for the lanes, and the ring."""

import cython
from cython.cimports.memferry.transfer.cargo import UP
from cython.cimports.memferry.transfer.cutting import FILE_PIECE_BYTES

from memferry.transfer.cargo import Cargo

# Below 4 MiB the gaps between copies show; above, the first and the last chunk, which overlap nothing.
CHUNK_BYTES = cython.declare(cython.size_t, 4 << 20)
SMALLEST_CHUNK_BYTES = cython.declare(cython.size_t, 256 << 10)
PIECE_BYTES = cython.declare(cython.size_t, 128 << 10)
SMALLEST_PIECE_BYTES = cython.declare(cython.size_t, 64 << 10)
# The link runs at under half speed over lines that sit in a core's own cache, so a slot must have
# left it by the time that its turn comes again.
UP_SLOTS = cython.declare(cython.size_t, 8)
DOWN_SLOTS = cython.declare(cython.size_t, 16)


def chunk_bytes_for(cargo: Cargo) -> int:
    chunk_bytes = SMALLEST_CHUNK_BYTES * (2 if cargo.nbytes <= 2 * SMALLEST_CHUNK_BYTES else 1)
    while chunk_bytes < CHUNK_BYTES and chunk_bytes * 12 < cargo.nbytes:
        chunk_bytes *= 2
    return chunk_bytes


def ring_bytes_for(cargo: Cargo) -> int:
    """Each slot of a direct job can hold a lane waiting for the disk, so its ring is the smaller one."""
    return CHUNK_BYTES * (UP_SLOTS if cargo.direction == UP or cargo.direct_file is not None else DOWN_SLOTS)


def piece_bytes_for(cargo: Cargo, chunk_bytes: int) -> int:
    if cargo.direct_file is not None:
        return chunk_bytes  # a disk writes a fifth slower in requests of 512 KiB
    largest_bytes = cython.declare(
        cython.size_t, PIECE_BYTES if cargo.file_names is None else FILE_PIECE_BYTES
    )
    return max(min(chunk_bytes // 8, largest_bytes), SMALLEST_PIECE_BYTES)
