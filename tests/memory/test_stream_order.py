"""The races that pools are known for, each forced by pausing a stream."""

import weakref

import pytest
from support import ForeignStream, MiB

import memferry as mf
from memferry.memory.recipes import POOL_TYPES
from memferry.testing import paused


@pytest.fixture(params=POOL_TYPES)
def tight(request, device):
    """A pool of each type that must reuse its one slab."""
    options = {"bins": [2 * MiB]} if request.param == "binning" else {}
    pool = POOL_TYPES[request.param](mf.DeviceMemory(device), max_bytes=2 * MiB, **options)
    pool.allocate(2 * MiB).close()
    return pool


def test_a_stream_reuses_its_own_block_at_once(device, stream):
    pool = mf.Pool(mf.DriverPool(device))
    with paused(stream):
        with pool.allocate(MiB, stream) as first:
            address = first.ptr
        assert pool.allocate(MiB, stream).ptr == address


def test_another_stream_gets_other_memory_rather_than_wait(device, stream):
    pool, other = mf.Pool(mf.DriverPool(device)), device.stream()
    with paused(stream):
        with pool.allocate(2 * MiB, stream) as first:
            address = first.ptr
        second = pool.allocate(2 * MiB, other)
        assert second.ptr != address
        other.synchronize()
    stream.synchronize()
    assert pool.allocate(2 * MiB, other).ptr == address


def test_memory_in_another_streams_list_is_not_out_of_reach(device, stream, tight):
    other = device.stream()
    with paused(stream):
        tight.allocate(2 * MiB, stream).close()
        with tight.allocate(2 * MiB, other):
            assert not other.done()


def test_a_dependency_follows_blocks_to_a_third_stream(device, stream):
    tight = mf.Pool(mf.DeviceMemory(device), max_bytes=2 * MiB)
    second, third = device.stream(), device.stream()
    with paused(stream):
        tight.allocate(2 * MiB, stream).close()
        with tight.allocate(256, second), tight.allocate(MiB, third):
            assert not third.done()


def test_a_recorded_stream_holds_the_block_but_not_the_owning_stream(device, stream, tight):
    owner = device.stream()
    with paused(stream):
        with tight.allocate(2 * MiB, owner) as buffer:
            buffer.record_stream(stream)
        owner.synchronize()
        with tight.allocate(2 * MiB, owner):
            assert not owner.done()


def test_a_block_of_two_busy_streams_waits_for_both(device, stream, tight):
    second, third = device.stream(), device.stream()
    with paused(stream):
        with paused(second):
            with tight.allocate(2 * MiB, second) as buffer:
                buffer.record_stream(stream)
            kept = tight.allocate(2 * MiB, third)
        second.synchronize()
        assert not third.done()
    kept.close()


def test_dead_streams_give_their_blocks_back_and_are_destroyed(device):
    pool, streams = mf.Pool(mf.DriverPool(device)), []
    for _ in range(200):
        stream = device.stream()
        pool.allocate(2 * MiB, stream).close()
        stream.synchronize()
        streams.append(weakref.ref(stream))
    assert pool.stats().reserved_bytes == 2 * MiB
    assert sum(alive() is not None for alive in streams) < 40


def test_a_stream_that_cannot_be_kept_is_fenced(device, stream, tight):
    doomed = device.stream()
    with paused(stream):
        doomed.wait(stream)
        buffer = tight.allocate(2 * MiB)
        buffer.record_stream(ForeignStream(doomed))
        del doomed
        buffer.close()
        other = device.stream()
        with tight.allocate(2 * MiB, other):
            assert not other.done()


def test_a_slab_goes_upstream_behind_its_stream(device, stream, tight):
    outer, other = mf.Pool(tight, max_idle_bytes=0), device.stream()
    with paused(stream):
        outer.allocate(2 * MiB, stream).close()
        assert outer.stats().reserved_bytes == 0
        with tight.allocate(2 * MiB, other):
            assert not other.done()


def test_pinned_memory_is_not_reused_before_our_copy_runs(device, stream):
    pinned, target = mf.get_resource(kind="pinned"), mf.get_resource().allocate(4097)
    with paused(stream):
        with pinned.allocate(4097) as first:
            first.view()[:] = b"a" * 4097
            mf.copy(target, first, stream=stream)
        with pinned.allocate(4097) as second:
            second.view()[:] = b"b" * 4097
    assert mf.to_host(target, stream=stream).tobytes() == b"a" * 4097


def test_a_pinned_block_that_the_user_saw_waits_for_every_stream(device, stream):
    pool = mf.Pool(mf.PinnedMemory(device))
    with paused(stream):
        with pool.allocate(2 * MiB) as first:
            address = first.ptr
        second = pool.allocate(2 * MiB)
        assert second.ptr != address
    device.synchronize()
    assert pool.allocate(2 * MiB).ptr == address


def test_the_pinned_fence_covers_other_devices(cpu):
    pool, elsewhere = mf.Pool(mf.PinnedMemory(cpu)), mf.device("cpu:1").stream()
    with paused(elsewhere):
        with pool.allocate(2 * MiB) as first:
            address = first.ptr
        assert pool.allocate(2 * MiB).ptr != address


def test_a_capped_pinned_pool_waits_for_its_fence_instead_of_failing(device):
    pool = mf.Pool(mf.PinnedMemory(device), max_bytes=2 * MiB)
    assert len({pool.allocate(2 * MiB).ptr for _ in range(20)}) == 1
