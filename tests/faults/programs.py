"""What needs a process of its own: `programs.py NAME FOLDER ARGUMENT...`."""

import atexit
import faulthandler
import functools
import gc
import importlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tripwires
from interruptions import Interruption
from operations import OPERATIONS, Attempt, Bench, check, in_a_child, noting
from support import MiB, assert_same, noise

import memferry as mf
from memferry.backends.cpu import CpuBackend
from memferry.parquet.workers import in_parallel
from memferry.system import limits

logging.getLogger("memferry").addHandler(logging.NullHandler())
TRANSFERS = [name for name in OPERATIONS if name.startswith(("to_", "round_trip", "copy"))]


def bench_in(folder, name, device=None):
    (folder / name).mkdir()
    return Bench(mf.device(device), folder / name)


def run_everything(bench):
    for name in OPERATIONS:
        bench.run(name)
    data = noise(70 * MiB + 7)  # more than a ring holds
    array = mf.to_device(data, wait=False).wait(bench.stream)
    assert_same(mf.to_host(array, stream=bench.stream, wait=False).result(), data)


@contextmanager
def busy_threads(folder, *groups):
    """A thread for each group runs its operations in turn."""
    stop, errors = threading.Event(), []

    def work(bench, names):
        try:
            for name in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(names)):
                bench.run(name)
        except Exception as error:
            errors.append(error)

    threads = [
        threading.Thread(target=work, args=(bench_in(folder, f"thread-{index}"), names), daemon=True)
        for index, names in enumerate(groups)
    ]
    for thread in threads:
        thread.start()
    yield
    stop.set()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def first_use(folder, relays_folder):
    """Threads, streams and staging are made once in a process, so each attempt gets a new one."""
    sys.path.insert(0, relays_folder)
    relays = importlib.import_module("relays")
    names = ["to_device_bulk", "round_trip_unwaited_small", "save_unwaited", "prefetch"]

    def attempt(wire, nth, how, name):
        try:
            with wire.armed(nth, how), thread_start_wired(wire):
                Bench(mf.device(), folder).run(name)
        except (mf.DeviceError, MemoryError):
            pass
        except RuntimeError as error:
            assert (name, str(error)) == ("prefetch", "can't start new thread")  # noqa: PT017
        bench = Bench(mf.device(), folder)
        bench.check_tidy()
        bench.run(name)
        bench.run("round_trip_unwaited_bulk")
        bench.check_tidy()

    def thread_start_wired(wire, start=threading.Thread.start):
        def refusing(thread):
            if wire.name == "pthread_create" and relays.is_tripped(wire.index):
                raise RuntimeError("can't start new thread")
            start(thread)

        return mock.patch.object(threading.Thread, "start", refusing)

    assert mf.prefetch
    assert mf.save
    with tripwires.laid(relays, CpuBackend) as wires:
        trials = [("pthread_create", nth, name) for nth in range(1, 6) for name in names]
        trials += [
            (call, nth, names[1]) for call in ("create_stream", "identify_stream") for nth in (1, 3, 9)
        ]
        for (call, nth, name), how in itertools.product(trials, ("once", "for good")):
            with noting(f"in {name}, call {nth} to {call} failed {how}"):
                in_a_child(functools.partial(attempt, wires[call], nth, how, name))


def leave_often(folder, runs):
    """Each run is forked before anything has started, as imports would take most of its time."""
    for name in ("torch", "pyarrow.parquet", "pyarrow.compute"):
        importlib.import_module(name)
    gc.freeze()
    seeds, running = list(range(int(runs))), {}
    while seeds or running:
        if seeds and len(running) < len(os.sched_getaffinity(0)):
            (own := folder / str(seed := seeds.pop())).mkdir()
            if not (child := os.fork()):
                os.dup2(os.open(own / "stderr", os.O_WRONLY | os.O_CREAT), 2)
                return leave(own, seed)
            running[child] = own, time.monotonic() + 90
        time.sleep(0.005)
        for child, (own, deadline) in list(running.items()):
            has_ended, status = os.waitpid(child, os.WNOHANG)
            if has_ended:
                del running[child]
                (own / "outcome").write_text(_outcome(own, os.waitstatus_to_exitcode(status)))
            elif time.monotonic() > deadline:
                os.kill(child, signal.SIGABRT)  # which makes it print its threads


def _outcome(folder, status):
    saved, last = folder / "saved.npy", folder / "last"
    is_whole = saved.exists() and np.load(saved).all() and last.exists() and last.read_bytes() == b"\1" * 9
    saved.unlink(missing_ok=True)
    return f"status {status}, files {'whole' if is_whole else 'lost'}"


def leave(folder, seed):
    """End, in one of four ways, while every kind of work is under way."""
    import torch

    dropping = threading.Event()

    class SlowToFree(np.ndarray):
        def __del__(self):
            dropping.set()
            time.sleep(0.005)

    def drop_tensors():
        """Return once they are being dropped: a thread that is killed in a tensor's destructor aborts."""
        mf.to_device([torch.from_numpy(SlowToFree(MiB // 2, np.uint8)) for _ in range(20)], wait=False)
        dropping.wait(1)

    atexit.register(drop_tensors)  # early, so that it runs late
    mf.configure(cpu_staging=seed % 3 > 0)
    choose = random.Random(seed)
    bench, source = bench_in(folder, "main"), np.ones(choose.choice([1, 9, 70]) * MiB, np.uint8)
    atexit.register(lambda: mf.write(folder / "last", mf.to_device(source[:9], wait=False).result()))
    mf.configure(trace=folder / "trace")
    passes = [
        iter(mf.Loader([bench_in(folder, "rows").parquet()] * 50, 100, max_bytes=MiB, framework=None)),
        iter(mf.prefetch(itertools.repeat([source[:MiB], torch.empty(9)]))),
    ]
    kept = [next(batches) for batches in passes]
    others = [name for name in OPERATIONS if name not in TRANSFERS]
    running = busy_threads(folder, *[choose.sample(names, len(names)) for names in (TRANSFERS, others)])
    running.__enter__()
    time.sleep(choose.random() / 10)
    for _ in range(3):
        kept.append(mf.to_device(source, wait=False).wait(bench.stream))
        mf.to_host(kept[-1], stream=bench.stream, wait=False, pinned=choose.random() < 0.5)
    mf.save(folder / "saved.npy", source, wait=False)
    mf.to_device(source, wait=False)
    globals().update(locals())
    sys.excepthook = lambda *error: None
    ending = seed % 4
    if ending == 1:
        sys.exit(3)
    if ending == 2:
        raise ValueError
    if ending == 3:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, choose.random() / 20 + 0.001)
        while True:
            mf.to_host(mf.to_device(source))


def interrupt_threads(folder):
    """A lock that stays held shows as a hang, in the next call or at the exit."""
    from pyarrow import fs

    faulthandler.dump_traceback_later(60, exit=True)
    sys.unraisablehook = lambda lost: None
    path, data = folder / "array.npy", noise(99)
    np.save(path, data)
    remote = fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())
    for attempt in (
        Attempt(lambda: in_parallel(abs, [-1, -2, -3], remote=True), [1, 2, 3]),
        Attempt(lambda: mf.load(path.name, filesystem=remote), data),
        Attempt(lambda: mf.save(path, data, wait=False).result(), None),
    ):
        check(attempt, attempt.call())
        (census := Interruption()).strikes(attempt)
        for nth in range(1, census.points + 1):
            Interruption(nth).strikes(attempt)
            check(attempt, attempt.call())


def fork_while_busy(folder):
    data = noise(MiB)
    live = [mf.to_device(data), mf.pinned_empty(MiB, "uint8"), mf.get_resource().allocate(MiB)]
    on_host, on_gpu = mf.to_host(live[0]), mf.device().kind != "cpu"

    def child(number):
        assert_same(on_host, data)
        if on_gpu:
            with pytest.raises(mf.DeviceError, match="spawn"):
                mf.to_device(noise(9 * MiB))
        else:
            assert_same(mf.to_host(live[0]), data)
        live.clear()
        mf.trim()
        mf.configure(default_device="cpu")
        bench = bench_in(folder, f"child-{number}")
        for name in list(OPERATIONS)[number % 3 :: 3]:
            bench.run(name)

    bench = bench_in(folder, "warm")
    for name in OPERATIONS:  # a child that is forked during an import cannot finish that import
        bench.run(name)
    with busy_threads(folder, TRANSFERS, [name for name in OPERATIONS if name not in TRANSFERS]):
        for number in range(int(os.environ.get("FAULT_POINTS", 9))):
            in_a_child(functools.partial(child, number))
    assert_same(mf.to_host(live[0]), data)


def fork_after_queued_work(folder):
    for turn in range(1, 20):
        array, cleared = mf.to_device(np.full(3 * MiB, turn, np.uint8)), mf.zeros(3 * MiB, "uint8")

        def child(array=array, cleared=cleared, turn=turn):
            assert (mf.to_host(array) == turn).all()
            assert not mf.to_host(cleared).any()

        in_a_child(child)
        del child, array, cleared


def _spawned(device, data):
    return mf.to_host(mf.to_device(data, device))


def spawn_while_busy(folder):
    data = noise(9 * MiB)
    array = mf.to_device(data)
    with busy_threads(folder, TRANSFERS), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(_spawned, (mf.device(), mf.to_host(array, pinned=True))), data)
        for unsendable in (array, mf.get_resource().allocate(1), mf.device().stream()):
            with pytest.raises(TypeError, match="pickle"):
                pool.apply(_spawned, (mf.device(), unsendable))


def one_cpu(folder):
    os.sched_setaffinity(0, {random.choice(list(os.sched_getaffinity(0)))})
    with busy_threads(folder, TRANSFERS):
        run_everything(bench_in(folder, "main"))


def small_container(folder):
    (folder / "groups").write_text("0::/\n")
    (folder / "memory.max").write_text(str(512 * MiB))
    limits.PROCESS_GROUPS, limits.GROUP_ROOT = folder / "groups", folder
    run_everything(bench_in(folder, "main"))
    for kind in ("host", "pinned"):
        with pytest.raises(mf.OutOfMemory, match=r"512\.?0* MiB|128\.?0* MiB"):
            mf.get_resource(kind=kind).allocate(600 * MiB)
    array = mf.zeros(40 * MiB, "uint8")
    results = [mf.to_host(array, pinned=True) for _ in range(6)]
    assert 100 * MiB <= mf.get_resource(kind="pinned").stats().reserved_bytes <= 128 * MiB
    del results
    assert mf.get_resource(kind="host").stats().reserved_bytes <= 64 * MiB


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
