"""Ctrl-C while a pool at its cap waits for a fence."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import tripwires
from support import ForeignStream, MiB

import memferry as mf
from memferry.memory.recipes import POOL_TYPES
from memferry.testing import paused


def press_ctrl_c():
    raise KeyboardInterrupt


@contextmanager
def signalled_soon(handler=press_ctrl_c):
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1))
    with tripwires.handling_signals(handler):
        timer.start()
        yield
        timer.join()


def capped(pool_type, upstream):
    """Its one slab is there already, as getting it might wait for a paused stream."""
    options = {"bins": [2 * MiB]} if pool_type == "binning" else {}
    pool = POOL_TYPES[pool_type](upstream, max_bytes=2 * MiB, **options)
    pool.allocate(2 * MiB).close()
    return pool


def park(pool):
    with pool.allocate(2 * MiB) as buffer:
        return buffer.ptr


@pytest.mark.parametrize("pool_type", POOL_TYPES)
@pytest.mark.parametrize("is_stacked", [False, True])
def test_ctrl_c_ends_the_wait_for_pinned_memory(cpu, pool_type, is_stacked):
    pool = capped(pool_type, mf.PinnedMemory(cpu))
    asked = mf.Pool(mf.Statistics(pool)) if is_stacked else pool
    with paused(cpu.stream()):
        address = park(pool)
        with pytest.raises(KeyboardInterrupt), signalled_soon():
            asked.allocate(2 * MiB)
    assert asked.allocate(2 * MiB).ptr == address
    asked.audit()


def test_ctrl_c_ends_the_wait_for_device_memory(cpu):
    pool, stream = mf.Pool(mf.DeviceMemory(cpu), max_bytes=4 * MiB), cpu.stream()
    with paused(stream):
        with pool.allocate(2 * MiB) as buffer:
            buffer.record_stream(ForeignStream(stream))
        with pytest.raises(KeyboardInterrupt), signalled_soon():
            pool.allocate(4 * MiB)  # it fits once the first slab has gone back
    pool.allocate(4 * MiB)
    pool.audit()


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_handler_raises_is_not_lost_within_numpy(cpu, error):
    def handle():
        raise error

    pool = capped("pool", mf.PinnedMemory(cpu))
    with paused(cpu.stream()), mf.numpy_allocator(pool):
        park(pool)
        with pytest.raises(error), signalled_soon(handle):
            np.ones(MiB, np.uint8)


def test_a_handler_may_use_the_pool_and_the_wait_goes_on(cpu):
    pool, seen = capped("pool", mf.PinnedMemory(cpu)), []
    pause = paused(cpu.stream())

    def handle():
        seen.append(pool.stats().free_bytes)
        pause.__exit__(None, None, None)

    pause.__enter__()
    address = park(pool)
    with signalled_soon(handle):
        assert pool.allocate(2 * MiB).ptr == address
    assert seen == [2 * MiB]
