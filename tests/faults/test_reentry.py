"""Finalisers and signal handlers run in the middle of a call, and may use memferry themselves."""

import gc
import sys

import numpy as np
import pytest
import tripwires
from operations import BULK, OPERATIONS, SMALL, Bench, check, noting, spread_over
from support import KiB, MiB, assert_same, noise

import memferry as mf
from memferry.memory.recipes import POOL_TYPES


class Litter:
    """Garbage that only a collection finds. Its finaliser frees, allocates and trims."""

    def __init__(self, resource, tally):
        self.cycle, self.resource, self.tally = self, resource, tally
        self.buffer = resource.allocate(3 * KiB)

    def __del__(self):
        self.buffer.close()
        self.resource.allocate(300 * KiB).close()
        self.resource.stats()
        self.resource.trim()
        self.tally.append(1)


@pytest.mark.parametrize("kind", ["device", "pinned", "host"])
@pytest.mark.parametrize("pool_type", POOL_TYPES)
def test_a_collection_inside_an_allocation(device, tmp_path, pool_type, kind):
    class Collecting(mf.Resource):
        def acquire(self, nbytes, stream):
            gc.collect()
            return super().acquire(nbytes, stream)

        def release(self, ptr, nbytes, stream):
            gc.collect()

    pool = POOL_TYPES[pool_type](Collecting(mf.get_resource(device, kind)))
    finalised, live = [], []
    with mf.Recorder(mf.Tracker(mf.Statistics(mf.Limit(pool, "1GiB"))), tmp_path / "trace") as stack:
        for turn in range(3):
            Litter(stack, finalised)
            live.append(stack.allocate((5 + turn) * MiB))  # too large for any slab so far
            assert len(finalised) == turn + 1
            mf.copy(live[-1].view("uint8")[:999], noise(999, seed=turn)).wait()
    for turn, buffer in enumerate(live):
        assert_same(mf.to_host(buffer.view("uint8")[:999]), noise(999, seed=turn))
        buffer.close()
    assert stack.stats().live_buffers == 0


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_collection_at_every_step(device, tmp_path, name):
    bench, finalised = Bench(device, tmp_path), []
    bench.run(name)
    attempt, steps = bench.prepare(name), iter(range(1 << 30))

    def collect(frame, event, argument):
        if frame.f_globals.get("__name__", "").startswith("memferry") and next(steps) % 25 == 0:
            Litter(bench.pools[0], finalised)
            gc.collect(0)

    thresholds = gc.get_threshold()
    Litter(bench.pools[0], finalised)
    try:
        gc.set_threshold(1)
        sys.setprofile(collect)
        result = attempt.call()
    finally:
        sys.setprofile(None)
        gc.set_threshold(*thresholds)
    check(attempt, result)
    del attempt, result
    bench.check_tidy()
    assert finalised


@pytest.mark.parametrize(
    "name", ["to_device_bulk", "to_host_bulk", "copy_chain", "save", "save_unwaited", "loader"]
)
def test_a_signal_handler_saves_a_checkpoint_during_every_call(relays, device, tmp_path, name):
    """As a job does when it is told that it will be pre-empted."""
    bench, path, saves = Bench(device, tmp_path), tmp_path / "checkpoint.safetensors", []
    state = {"weights": noise(BULK), "moments": noise(SMALL)}
    on_device = mf.to_device(state)
    bench.run(name)
    with (
        tripwires.handling_signals(lambda: saves.append(mf.save(path, on_device, wait=False))),
        tripwires.laid_for(relays, device) as wires,
    ):
        for wire, count in bench.calls_made(name, wires.values()).items():
            for nth in spread_over(count, 1):
                attempt = bench.prepare(name)
                with noting(f"call {nth} of {count} to {wire.name}"), wire.armed(nth, "signal"):
                    check(attempt, attempt.call())
    assert {save.result() for save in saves} == {None}
    assert np.array_equal(mf.load(path, framework="numpy")["weights"], state["weights"])
