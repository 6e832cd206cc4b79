import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from support import MiB, assert_same, bulk_stagings, noise

import memferry as mf
from memferry.testing import paused


def test_arrays_come_from_the_host_pool_and_outlive_the_block(cpu):
    with mf.numpy_allocator() as pool:
        array = np.arange(MiB) * 2
    assert pool is mf.get_resource(kind="host")
    assert (get_handler_name(array), get_handler_name()) == ("memferry", "default_allocator")
    assert pool.stats().live_buffers == 1
    assert_same(array, np.arange(MiB) * 2)
    del array
    assert pool.stats().live_buffers == 0


def test_a_batch_built_in_pinned_memory_is_not_staged(device):
    with mf.numpy_allocator(mf.get_resource(kind="pinned")):
        batch = np.stack([noise(MiB, seed=seed) for seed in range(6)])
    bulk_uses = bulk_stagings(device)
    on_device = mf.to_device(batch)
    assert bulk_stagings(device) == bulk_uses
    assert_same(mf.to_host(on_device), batch)


def test_a_pinned_array_is_not_reused_while_a_stream_may_read_it(device, stream):
    with mf.numpy_allocator(mf.get_resource(kind="pinned")), paused(stream):
        assert np.empty(MiB, np.uint8).ctypes.data != np.empty(MiB, np.uint8).ctypes.data


@pytest.mark.parametrize("kind", ["host", "pinned"])
@pytest.mark.parametrize("nbytes", [0, 100, MiB + 1, 41 * MiB + 1])
def test_zeros_are_zero_in_reused_memory(cpu, kind, nbytes):
    with mf.numpy_allocator(mf.get_resource(kind=kind)):
        np.full(nbytes, 255, np.uint8)
        assert not np.zeros(nbytes, np.uint8).any()


def test_resizing_keeps_the_content(cpu):
    with mf.numpy_allocator():
        array = noise(10).copy()
        for nbytes in (1000, 40_000, 41_000, 70_000, 3 * MiB, 2 * MiB, 50_000, 20):
            kept = array.copy()[:nbytes]
            array.resize(nbytes, refcheck=False)
            assert_same(array[: len(kept)], kept)
            array[:] = noise(nbytes, seed=nbytes)
        assert np.loadtxt(io.StringIO("1 2\n" * 50_000)).sum() == 150_000
        assert np.fromiter(range(100_000), np.int64).sum() == 99_999 * 50_000


def test_other_threads_are_left_alone(cpu):
    names, inside = [], threading.Event()
    thread = threading.Thread(target=lambda: inside.wait() and names.append(get_handler_name()))
    thread.start()
    with mf.numpy_allocator():
        inside.set()
        thread.join()
    assert names == ["default_allocator"]


def test_a_limit_gives_numpys_memory_error_and_a_pinned_cap_pageable_memory(cpu):
    with mf.numpy_allocator(mf.Limit(mf.HostMemory(), MiB)):
        with pytest.raises(MemoryError):
            np.ones(MiB)
        assert np.ones(MiB // 16).all()
    with mf.numpy_allocator(mf.Pool(mf.PinnedMemory(), max_bytes=MiB)) as pool:
        assert np.ones(MiB).all()
    assert pool.stats().total_buffers == 0


def test_device_memory_is_refused(cpu):
    with pytest.raises(ValueError, match="host or pinned"), mf.numpy_allocator(mf.get_resource()):
        pass


def test_an_uninitialised_resource_is_refused(cpu):
    forgetful = type("Forgetful", (mf.Pool,), {"__init__": lambda self: None})()
    with pytest.raises(TypeError, match="must call super"), mf.numpy_allocator(forgetful):
        np.ones(MiB)


def test_a_python_resource_may_use_numpy_and_leaves_exceptions_alone(cpu):
    backing = {}

    def allocate(nbytes, stream):
        array = np.empty(nbytes, np.uint8)
        backing[array.ctypes.data] = array
        return array.ctypes.data

    resource = mf.CallbackMemory(allocate, lambda ptr, *_: backing.pop(ptr), kind="host")
    with mf.numpy_allocator(resource), pytest.raises(IndexError):
        np.ones(100_000)[10**7]
    assert (resource.stats().total_buffers, backing) == (1, {})


def test_an_exit_in_another_thread_does_not_end_the_main_one(cpu):
    def allocate():
        with mf.numpy_allocator(mf.OnFailure(mf.Limit(mf.HostMemory(), 1024), sys.exit)):
            np.empty(MiB)

    with ThreadPoolExecutor() as threads:
        assert isinstance(threads.submit(allocate).exception(), MemoryError)
