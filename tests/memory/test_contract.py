"""What every resource promises, on every back end."""

import dataclasses
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MiB, assert_same, noise

import memferry as mf
from memferry.testing import paused


class Passing(mf.Resource):
    def acquire(self, nbytes, stream):
        return self.upstream.allocate(nbytes, stream)


def by_address(source):
    live = {}

    def allocate(nbytes, stream):
        buffer = source.allocate(nbytes, stream)
        live[buffer.ptr] = buffer
        return buffer.ptr

    def free(ptr, nbytes, stream):
        buffer = live.pop(ptr)
        buffer.record_stream(stream)
        buffer.close()

    return mf.CallbackMemory(allocate, free, device=source.device, kind=source.kind)


RESOURCES = {
    "DeviceMemory": mf.DeviceMemory,
    "PinnedMemory": mf.PinnedMemory,
    "HostMemory": lambda device: mf.HostMemory(),
    "DriverPool": mf.DriverPool,
    "private DriverPool": lambda device: mf.DriverPool(device, private=True, prime="4MiB"),
    "Pool of DeviceMemory": lambda device: mf.Pool(mf.DeviceMemory(device)),
    "Pool of DriverPool": lambda device: mf.Pool(mf.DriverPool(device), initial_bytes="1MiB"),
    "Pool of PinnedMemory": lambda device: mf.Pool(mf.PinnedMemory(device)),
    "Pool of HostMemory": lambda device: mf.Pool(mf.HostMemory(), max_idle_bytes=0),
    "Pool of Pool": lambda device: mf.Pool(mf.Pool(mf.DriverPool(device)), max_idle_bytes=0),
    "ManagedMemory": lambda device: mf.ManagedMemory(device, prefetch=True),
    "Pool of ManagedMemory": lambda device: mf.Pool(mf.ManagedMemory(device)),
}
STACKS = {
    "BucketPool by page": mf.BucketPool,
    "BucketPool by power2": lambda source: mf.BucketPool(source, rounding="power2"),
    "BucketPool by function": lambda source: mf.BucketPool(source, rounding=lambda nbytes: nbytes + 7),
    "Binning": lambda source: mf.Binning([256, 1000, "64KiB", "3MiB"], source),
    "Limit": lambda source: mf.Limit(mf.Pool(source), "1GiB"),
    "Aligned": lambda source: mf.Aligned(mf.Pool(source), 4096),
    "OnFailure": lambda source: mf.OnFailure(mf.Pool(source), lambda nbytes: False),
    "Statistics": lambda source: mf.Statistics(mf.Pool(source)),
    "Tracker": lambda source: mf.Tracker(mf.Pool(source)),
    "Recorder": lambda source: mf.Recorder(mf.Pool(source), os.devnull),
    "subclass": lambda source: Passing(mf.Pool(source)),
    "CallbackMemory": by_address,
}
for source in ("DriverPool", "PinnedMemory", "HostMemory"):
    for name, stack in STACKS.items():
        RESOURCES[f"{name} of {source}"] = lambda device, stack=stack, make=RESOURCES[source]: stack(
            make(device)
        )


@pytest.fixture(params=RESOURCES)
def make(request, device):
    return lambda: RESOURCES[request.param](device)


@pytest.fixture
def resource(make):
    return make()


def test_live_buffers_are_aligned_and_keep_their_bytes(resource):
    contents = [noise(nbytes, seed=nbytes) for nbytes in (1, 255, 256, 257, 4097, MiB + 1, 33 * MiB)]
    buffers = [resource.allocate(content.nbytes) for content in contents]
    mf.copy(buffers, contents).wait()
    for buffer, content in zip(buffers, contents, strict=True):
        assert (buffer.nbytes, buffer.ptr % 256, buffer.resource) == (content.nbytes, 0, resource)
        assert_same(mf.to_host(buffer), content)


def test_statistics_follow_the_buffers(resource):
    with resource.allocate("5MiB"), resource.allocate(7):
        during = resource.stats()
    after = resource.stats()
    assert (during.used_bytes, during.live_buffers) == (5 * MiB + 7, 2)
    assert during.reserved_bytes >= during.used_bytes
    assert (after.used_bytes, after.live_buffers, after.peak_bytes) == (0, 0, 5 * MiB + 7)
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.used_bytes = 1
    resource.trim()
    assert resource.stats().reserved_bytes == 0


def test_an_empty_buffer(resource):
    with resource.allocate(0) as buffer:
        assert (buffer.nbytes, buffer.ptr, len(buffer.view())) == (0, 0, 0)
        assert mf.to_host(buffer).shape == (0,)


def test_a_closed_buffer_is_refused_and_closing_twice_is_harmless(resource):
    buffer = resource.allocate(16)
    buffer.close()
    buffer.close()
    assert resource.stats().live_buffers == 0
    for use in (
        lambda: buffer.ptr,
        buffer.view,
        lambda: mf.to_host(buffer),
        lambda: mf.copy(buffer, bytes(16)),
    ):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("arguments", [(), ("float32", (2, 8))])
def test_a_view_outlives_the_closed_buffer(resource, arguments):
    with resource.allocate(64) as buffer:
        mf.copy(buffer, noise(64)).wait()
        view = buffer.view(*arguments)
    with resource.allocate(64) as other:
        mf.copy(other, bytes(64)).wait()
    assert mf.to_host(view).tobytes() == noise(64).tobytes()
    del view
    assert resource.stats().live_buffers == 0


def test_a_view_must_fit(resource):
    with resource.allocate(10) as buffer:
        for arguments in (("float32",), ("uint8", 11)):
            with pytest.raises(ValueError, match="10 bytes"):
                buffer.view(*arguments)


def test_a_buffer_keeps_its_resource_and_garbage_collection_frees_both(make):
    resource = make()
    buffer, alive = resource.allocate(16), weakref.ref(resource)
    del resource
    gc.collect()
    assert alive() is buffer.resource
    del buffer
    assert alive() is None


def test_bad_sizes_leave_the_resource_working(resource):
    with pytest.raises(ValueError, match="negative"):
        resource.allocate(-1)
    with pytest.raises(TypeError, match="size"):
        resource.allocate(1.5)
    for absurd in (1 << 50, 1 << 80):
        with pytest.raises(mf.OutOfMemory, match=r"bytes .* wanted"):
            resource.allocate(absurd)
    assert resource.stats().live_buffers == 0
    resource.allocate(1).close()


def test_a_transfer_keeps_a_closed_buffer(resource, stream):
    target = mf.empty(4097, np.uint8)
    with resource.allocate(4097) as source:
        mf.copy(source, noise(4097)).wait()
        with paused(stream):
            transfer = mf.copy(target, source, stream=stream)
            source.close()
            assert resource.stats().live_buffers == 1
    assert_same(mf.to_host(transfer.result()), noise(4097))
    assert resource.stats().live_buffers == 0


def test_threads_share_a_resource(resource, device):
    start = threading.Barrier(4)

    def churn(seed):
        stream = device.stream()
        start.wait()
        for nbytes in np.random.default_rng(seed).integers(1, 100_000, 25):
            content = noise(nbytes, seed=seed)
            with resource.allocate(nbytes, stream) as buffer:
                mf.copy(buffer, content, stream=stream)
                assert_same(mf.to_host(buffer, stream=stream), content)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
