"""Each call that an operation makes fails in turn: the error is clear, nothing leaks, the next call works."""

import errno
import sys

import pytest
import tripwires
from interruptions import Interruption
from operations import OPERATIONS, Bench, check, noting, spread_over
from support import eventually

import memferry as mf

FOR_NEW_MEMORY = {*tripwires.ALLOCATING, "mmap64"}


def fails(bench, name, wire, nth, how):
    attempt = bench.prepare(name)
    if wire.name in FOR_NEW_MEMORY:
        mf.trim()
    try:
        with wire.armed(nth, how):
            result = attempt.call()
    except (mf.DeviceError, MemoryError, OSError) as error:
        failure = getattr(error, "errno", errno.EIO)
    else:
        check(attempt, result)
        return False
    assert failure in (errno.EIO, errno.ENOSPC, errno.ENOMEM)
    attempt.after_failure()
    return True


def fail_every_call(relays, bench, name, points):
    bench.run(name)
    mf.trim()
    failures, free_bytes = 0, bench.device.free_bytes
    with tripwires.laid_for(relays, bench.device) as wires:
        allocating = [wire for wire in wires.values() if wire.name in FOR_NEW_MEMORY]
        counts = bench.calls_made(name, wires.values()) | bench.calls_made(name, allocating, trimmed=True)
        for wire, count in counts.items():
            lasting = "with all" if wire.is_of_backend and wire not in allocating else "for good"
            for nth in spread_over(count, points):
                for how in ("once", lasting):
                    with noting(f"call {nth} of {count} to {wire.name} failed {how}"):
                        failures += fails(bench, name, wire, nth, how)
                        bench.check_tidy()
                        bench.run(name)
    assert failures
    if bench.device.kind == "cpu":  # a GPU is shared with other processes
        bench.check_tidy()
        eventually(lambda: mf.trim() >= 0 and bench.device.free_bytes >= free_bytes, "a slab was lost")


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_call_fails_in_turn(relays, device, tmp_path, name):
    fail_every_call(relays, Bench(device, tmp_path), name, 4)


@pytest.mark.parametrize("name", ["to_device_bulk", "to_host_tree", "round_trip_unwaited_bulk", "copy_chain"])
def test_every_call_fails_in_turn_with_no_staging(relays, cpu, tmp_path, name):
    mf.configure(cpu_staging=False)
    fail_every_call(relays, Bench(cpu, tmp_path), name, 3)


def test_every_call_around_the_kernels_fails_in_turn(relays, kernels, tmp_path, monkeypatch):
    if kernels.kind != "cpu":
        pytest.skip("on a GPU, the test above runs the kernels")
    launches = []
    # The interpreter would take a minute. With no kernel run, pyarrow decodes what the waves have carried.
    monkeypatch.setattr("memferry.kernels.launch.Kernel.interpret", lambda *arguments: launches.append(1))
    bench = Bench(kernels, tmp_path)
    fail_every_call(relays, bench, "read_parquet", 6)
    assert launches


@pytest.mark.parametrize("name", OPERATIONS)
def test_ctrl_c_anywhere_in_the_interpreted_code(device, tmp_path, monkeypatch, name):
    bench, census, in_finalisers = Bench(device, tmp_path), Interruption(), []
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: in_finalisers.append(lost.exc_type))
    bench.run(name)
    census.strikes(bench.prepare(name))
    for nth in spread_over(census.points, 60):
        interruption = Interruption(nth)
        in_finalisers.clear()
        was_raised = interruption.strikes(bench.prepare(name))
        with noting(f"point {nth} of {census.points}: {interruption.place}"):
            assert was_raised or in_finalisers == [KeyboardInterrupt] or interruption.place is None
            bench.check_tidy()
            bench.run(name)


def test_ctrl_c_at_any_point_leaves_the_threads_at_work(program):
    program("interrupt_threads", MEMFERRY_DEFAULT_DEVICE="cpu:0")


@pytest.mark.parametrize("name", OPERATIONS)
def test_ctrl_c_during_every_call(relays, device, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: None)  # it may land in a finaliser
    bench = Bench(device, tmp_path)
    bench.run(name)
    with tripwires.laid_for(relays, device) as wires:
        compiled = [wire for wire in wires.values() if not wire.name.startswith("os.")]
        for wire, count in bench.calls_made(name, compiled).items():
            for nth in spread_over(count, 2):
                with noting(f"call {nth} of {count} to {wire.name}"):
                    interrupt(bench.prepare(name), wire, nth)
                    bench.check_tidy()
                    bench.run(name)


def interrupt(attempt, wire, nth):
    under_way = True

    def press_ctrl_c():
        if under_way:
            raise KeyboardInterrupt

    with tripwires.handling_signals(press_ctrl_c), wire.armed(nth, "signal"):
        try:
            try:
                attempt.call()
            finally:
                under_way = False
        except KeyboardInterrupt:
            attempt.after_failure()
