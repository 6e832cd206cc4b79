"""The layout of a trace file, as docs/traces.md describes it: a header, then records of the same size."""

import struct

import numpy as np

MAGIC = b"memferry trace\n\0"
VERSION = 1

ALLOCATE, FREE, FAILURE, RESERVED, TEXT = range(1, 6)

# Magic, version, process id, and the start in nanoseconds since 1970.
HEADER = struct.Struct("<16sIIQ40x")
RECORD = np.dtype(
    [(field, "<u4") for field in ("action", "resource", "thread", "holder")]
    + [(field, "<u8") for field in ("time_ns", "stream", "address", "nbytes")]
    + [(field, "<u8") for field in ("slab_address", "slab_bytes", "reserved_bytes")]
)
TEXT_RECORD = np.dtype([("action", "<u4"), ("name", "<u4"), ("text", "S64")])
