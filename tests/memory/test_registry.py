import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import memferry as mf


def test_the_defaults_are_capped_pools():
    printed = run_python("""
        import memferry as mf
        from memferry.system.limits import memory_bytes
        device, pinned, host = (mf.get_resource(kind=kind) for kind in ("device", "pinned", "host"))
        print(type(device.upstream).__name__, device.max_idle_bytes >> 20, device.stats().reserved_bytes)
        print(memory_bytes() // pinned.max_bytes, memory_bytes() // host.max_idle_bytes)
    """)
    assert printed.split() == ["DriverPool", "256", "0", "4", "8"]


def test_a_buffer_goes_back_to_the_resource_that_it_came_from(device):
    first, second = mf.get_resource(), mf.Pool(mf.DriverPool(device))
    array = mf.to_device(np.ones(4))
    assert mf.set_resource(second) is first
    assert mf.get_resource(device) is second
    assert mf.to_host(array).tolist() == [1] * 4
    del array
    assert (first.stats().live_buffers, second.stats().total_buffers) == (0, 0)


def test_using_concerns_one_device_and_kind(cpu):
    pinned, host = mf.PinnedMemory("cpu:1"), mf.HostMemory()
    with mf.using(pinned), mf.using(host) as entered:
        assert entered is mf.get_resource("cpu:1", "host") is host
        assert mf.get_resource("cpu:1", "pinned") is pinned
        assert pinned not in (mf.get_resource("cpu:0", "pinned"), mf.get_resource("cpu:1"))
        kept = mf.to_host(mf.zeros(8, "uint8"))
    assert mf.get_resource(kind="host") is not host
    assert host.stats().used_bytes == kept.nbytes


def test_using_is_local_to_a_thread_and_a_task(cpu):
    default = mf.get_resource()

    async def task(resource):
        with mf.using(resource):
            await asyncio.sleep(0)
            return mf.get_resource() is resource

    async def both():
        return await asyncio.gather(task(mf.DeviceMemory()), task(mf.DeviceMemory()))

    assert asyncio.run(both()) == [True, True]
    with ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        with mf.using(mf.DeviceMemory()):
            assert threads.submit(mf.get_resource).result() is default


def test_bad_arguments():
    with pytest.raises(ValueError, match="'device', 'pinned' or 'host'"):
        mf.get_resource(kind="gpu")
    with pytest.raises(TypeError, match="resource"):
        mf.set_resource("pool")
