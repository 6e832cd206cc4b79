"""The promises about order and lifetime, with the races forced by pausing a stream."""

import asyncio
import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import SIZES, ForeignStream, MiB, assert_same, eventually, noise

import memferry as mf
from memferry.testing import paused

every_size = pytest.mark.parametrize("nbytes", SIZES)


@every_size
def test_the_source_may_change_once_to_device_returns(stream, nbytes):
    source = noise(nbytes)
    with paused(stream):
        array = mf.to_device(source, stream=stream)
        source[:] = 0
        mf.to_device(source)
    assert_same(mf.to_host(array), noise(nbytes))


@every_size
def test_so_may_a_pinned_source(device, nbytes):
    source = mf.pinned_empty(nbytes, np.uint8)
    source[:] = 1
    array = mf.to_device(source)
    source[::-1] = 0
    assert mf.to_host(array).all()


@every_size
def test_results_are_never_overwritten(device, nbytes):
    results = [mf.to_host(mf.to_device(noise(nbytes, seed=seed)), pinned=seed % 2) for seed in range(4)]
    for seed, result in enumerate(results):
        assert_same(result, noise(nbytes, seed=seed))


@every_size
@pytest.mark.parametrize("pinned", [False, True])
def test_a_download_waits_for_its_producer_and_the_caller_does_not(stream, nbytes, pinned):
    with paused(stream):
        array = mf.zeros(nbytes, np.uint8, stream=stream)
        mf.copy(array, noise(nbytes), stream=stream)
        transfer = mf.to_host(array, pinned=pinned, wait=False)
        assert not transfer.done()
    assert_same(transfer.result(), noise(nbytes))


@every_size
def test_a_transfer_runs_beside_a_busy_stream_until_it_is_waited_for(device, nbytes):
    with paused(device.default_stream):
        transfer = mf.to_device(noise(nbytes), wait=False)
        eventually(transfer.done)
    assert_same(mf.to_host(transfer.result()), noise(nbytes))


@every_size
@pytest.mark.parametrize("upload", [True, False])
def test_waiting_with_a_stream_holds_only_that_stream(device, stream, nbytes, upload):
    consumer, host = device.stream(), noise(nbytes)
    array = mf.to_device(~host, stream=stream)
    with paused(stream):
        transfer = mf.copy(array, host) if upload else mf.copy(host, array)
        transfer.wait(consumer)
        assert not consumer.done()
    consumer.synchronize()
    assert_same(host, noise(nbytes) if upload else ~noise(nbytes))
    assert_same(mf.to_host(array), host)


def test_a_copy_that_should_have_been_quick_still_holds_its_consumer(device):
    mf.configure(cpu_staging=True)
    consumer, source, target = device.stream(), mf.to_device(noise(MiB)), mf.zeros(MiB, np.uint8)
    device.synchronize()
    across_and_small = (2, True)
    with paused(device.companion(across_and_small)):
        transfer = mf.copy(target, source)
        transfer.wait(consumer)
        assert not consumer.done()
    consumer.synchronize()
    assert_same(mf.to_host(target), noise(MiB))


@every_size
def test_a_chain_through_the_host_on_one_stream(stream, nbytes):
    first, middle, last = mf.to_device(noise(nbytes)), np.zeros(nbytes, np.uint8), mf.zeros(nbytes, np.uint8)
    with paused(stream):
        mf.copy(middle, first, stream=stream)
        mf.copy(last, middle, stream=stream)
    assert_same(mf.to_host(last, stream=stream), noise(nbytes))


@every_size
def test_later_calls_see_a_copy_that_nobody_waited_for(stream, nbytes):
    source, middle = mf.to_device(noise(nbytes), stream=stream), np.zeros(nbytes, np.uint8)
    with paused(stream):
        mf.copy(middle, source)
        transfer = mf.to_device(middle, wait=False)
    assert_same(mf.to_host(transfer.result()), noise(nbytes))


@every_size
def test_a_transfer_keeps_its_ends_and_lets_go_unasked(stream, nbytes):
    source, target = noise(nbytes).copy(), mf.empty(nbytes, np.uint8, stream=stream)
    alive = weakref.ref(source)
    with paused(stream):
        transfer = mf.copy(target, source)
        del source
        assert alive() is not None
    eventually(lambda: alive() is None)
    assert_same(mf.to_host(transfer.result()), noise(nbytes))


def test_a_dropped_transfer_runs_to_its_end(device):
    out = np.zeros(9 * MiB, np.uint8)
    mf.to_host(mf.to_device(noise(9 * MiB)), out=out, wait=False)
    eventually(lambda: mf.get_resource().stats().live_buffers == 0)
    assert_same(out, noise(9 * MiB))


def test_awaiting_leaves_the_event_loop_free(stream):
    async def main():
        with paused(stream):
            transfer = mf.to_host(mf.to_device(noise(99), stream=stream), wait=False)
            waiters = asyncio.gather(transfer, asyncio.ensure_future(transfer))
            await asyncio.sleep(0.01)
            assert not waiters.done()
        return [*await waiters, await transfer]

    for result in asyncio.run(main()):
        assert_same(result, noise(99))


def test_a_blocked_stream_never_holds_all_the_staging(device, stream):
    bulk, small = noise(70 * MiB), noise(4 * MiB)
    array = mf.to_device(bulk, stream=stream)
    targets = [mf.empty(source.shape, np.uint8) for source in [bulk] * 8 + [small] * 30]

    def flood(sources, targets):
        return [
            mf.copy(target, source, stream=stream) for source, target in zip(sources, targets, strict=True)
        ]

    with ThreadPoolExecutor(2) as threads, paused(stream):
        waiting = [mf.to_host(array, wait=False) for _ in range(6)]
        floods = [
            threads.submit(flood, [bulk] * 8, targets[:8]),
            threads.submit(flood, [small] * 30, targets[8:]),
        ]
        for source in (bulk, small) * 3:
            other = device.stream()
            assert_same(mf.to_host(mf.to_device(source, stream=other)), source)
    for transfer in waiting + floods[0].result() + floods[1].result():
        result = mf.to_host(transfer.result())
        assert_same(result, bulk if result.size == bulk.size else small)


def test_several_threads_wait_for_one_transfer(device):
    transfer = mf.to_host(mf.to_device(noise(70 * MiB)), wait=False)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: transfer.result(), range(4)))
    assert all(result is results[0] for result in results)
    assert_same(results[0], noise(70 * MiB))


def test_threads_mixing_every_kind_of_transfer(device):
    def work(seed):
        random, stream = np.random.default_rng(seed), device.stream()
        for _ in range(25):
            source = noise(int(2 ** random.uniform(0, 24.5)), seed=seed)
            named = stream if random.random() < 0.5 else None
            if random.random() < 0.5:
                array = mf.to_device(source, stream=named)
            else:
                array = mf.to_device(source, stream=named, wait=False).wait(stream)
            back = mf.to_host(array, pinned=random.random() < 0.3, stream=named, wait=False)
            assert_same(back.result(), source)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@every_size
def test_a_foreign_stream_is_followed_and_served(device, stream, nbytes):
    foreign = ForeignStream(stream)
    array = mf.to_device(noise(nbytes), stream=foreign)
    with paused(stream):
        transfer = mf.to_host(array, wait=False)
        array.stream.synchronize()
        assert_same(
            mf.to_host(mf.to_device(noise(nbytes, seed=1), wait=False).result()), noise(nbytes, seed=1)
        )
        assert not transfer.done()
    assert_same(transfer.result(), noise(nbytes))


@pytest.mark.parametrize("nbytes", [0, 100])
def test_a_transfer_that_is_over_at_once_takes_a_stream_of_its_own_device(cpu, nbytes):
    mf.configure(cpu_staging=False)
    stream = ForeignStream(own := mf.device("cpu:1").stream())
    array = mf.to_device(noise(nbytes), own.device, wait=False).wait(stream)
    assert_same(mf.copy(~noise(nbytes), array).wait(stream), noise(nbytes))


def test_a_transfer_that_is_over_at_once_refuses_what_is_no_stream(cpu):
    mf.configure(cpu_staging=False)
    with pytest.raises(TypeError, match="a stream is"):
        mf.copy(mf.empty(100, np.uint8), noise(100)).wait(5.0)


@pytest.mark.parametrize("nbytes", [100, MiB])
def test_a_download_with_gaps_takes_a_stream_of_its_own_device(cpu, nbytes):
    stream = ForeignStream(own := mf.device("cpu:1").stream())
    array, out = mf.to_device(noise(nbytes), own.device), np.zeros(nbytes // 2, np.uint8)
    assert_same(mf.to_host(array[::2], out=out, stream=stream), noise(nbytes)[::2])


def test_a_small_upload_is_queued_on_a_foreign_stream_itself(cpu):
    stream = cpu.stream()
    with mf.using(mf.DeviceMemory()), paused(cpu.companion(("stand-in", stream.id))):
        array = mf.to_device(noise(4000), stream=ForeignStream(stream))
        stream.synchronize()
        assert ctypes.string_at(array.ptr, 4000) == noise(4000).tobytes()


def test_transfers_behind_different_streams_do_not_hold_each_other_up(device, stream):
    held, free = mf.to_device(noise(99), stream=stream), mf.to_device(noise(99), stream=device.stream())
    with paused(stream):
        waiting = mf.to_device(held, wait=False)
        assert_same(mf.to_host(mf.to_device(free, wait=False).result()), noise(99))
    waiting.wait()


def test_a_host_leaf_does_not_make_an_offload_block(stream):
    state = {"weight": mf.to_device(noise(99)), "step": np.array(3)}
    with paused(stream):
        transfer = mf.to_host(state, stream=stream, wait=False)
    assert transfer.result()["step"] == 3


def test_finished_transfers_do_not_count_against_a_cap(device):
    source = noise(2 * MiB)
    with mf.using(mf.Pool(mf.DriverPool(device), max_bytes=2 * MiB)):
        for _ in range(30):
            mf.to_device(source, wait=False).wait(device.default_stream)
            device.synchronize()
