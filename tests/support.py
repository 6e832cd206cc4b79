import os
import subprocess
import sys
import textwrap
import time

import numpy as np

from memferry.backends.device import _own_streams
from memferry.transfer.staging import staging_for

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

# One for each path: no job, no lanes, a small job, a bulk job, and more than one turn of the ring.
SIZES = [4097, 99_999, MiB + 3, 9 * MiB + 5, 70 * MiB + 7]


def noise(shape, dtype=np.uint8, seed=0):
    """Random bits, so that no two positions can be mixed up unseen."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape, dtype=np.int64))
    words = np.random.default_rng(seed).integers(0, 2**64, count * dtype.itemsize // 8 + 1, dtype=np.uint64)
    raw = words.view(np.uint8)[: count * dtype.itemsize]
    return (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(_bytes_of(actual), _bytes_of(expected))


def _bytes_of(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class ForeignStream:
    """One of our streams in the guise of another library's, whose owner may destroy it at any time."""

    def __init__(self, stream):
        self.handle = stream.handle
        _own_streams.pop(self.handle, None)

    def __cuda_stream__(self):
        return 0, self.handle


def bulk_stagings(device):
    """How many bulk transfers have been staged so far."""
    return sum(pool.stats().total_buffers for pool in staging_for(device).pools[2:])


def eventually(condition, message="it never happened", timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, message
        time.sleep(0.001)


def run_python(code, **environment):
    """Run a program that must succeed, and return what it printed."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
