"""Every public operation, in a form that can be tried again and again, and what none may leave behind."""

import faulthandler
import functools
import gc
import itertools
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from support import KiB, MiB, assert_same, noise

import memferry as mf
from memferry.memory.resource import before_trim
from memferry.transfer.staging import staging_for

# No job, a job that is left to its stream, and a bulk job of several chunks.
TINY, SMALL, BULK = 4 * KiB + 1, 600 * KiB + 3, 4 * MiB + 5
ROWS = 3000
OPERATIONS = {}
COMPLAINT = re.compile("Traceback|Exception|Fatal")  # on a program's stderr


class Attempt(NamedTuple):
    call: Callable[[], Any]
    expected: Any  # an array, or a list or a dict of them
    outcome: Callable[[Any], Any] = lambda result: result
    after_failure: Callable[[], Any] = lambda: None


@functools.cache
def _content(nbytes, turn):
    return noise(nbytes, seed=turn)


def in_a_child(work, timeout_s=30):
    """Fork, and require that `work` returns."""
    if not (child := os.fork()):
        try:
            faulthandler.dump_traceback_later(timeout_s, exit=True)
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, f"the child's status is {status}"


class Bench:
    """Its data changes with each turn, so that stale bytes in reused memory are never the right ones."""

    def __init__(self, device, folder):
        self.device, self.folder, self.stream = device, folder, device.stream()
        self._gc_threshold = gc.get_threshold()
        self._turns, self.turn = itertools.cycle(range(3)), 0
        self.pools = [mf.get_resource(device, kind) for kind in ("device", "pinned", "host")]
        self.pools += staging_for(device).pools

    def prepare(self, name):
        self.turn = next(self._turns)
        return OPERATIONS[name](self)

    def data(self, nbytes):
        return _content(nbytes, self.turn)

    def tree(self):
        return {"tiny": self.data(TINY), "small": self.data(SMALL), "strided": self.data(30 * KiB)[::3]}

    def table(self):
        return {name: self.data(8 * ROWS + at)[at:].view(np.int64) for at, name in ((0, "a"), (8, "b"))}

    def file(self, name, write):
        path = self.folder / f"{self.turn}-{name}"
        if not path.exists():
            write(path)
        return path

    def parquet(self):
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.table(self.table())
        return self.file("rows.parquet", lambda path: pq.write_table(table, path, row_group_size=ROWS // 2))

    def leftovers(self):
        for let_go in before_trim:
            let_go()
        found = [f"a buffer of {pool!r}" for pool in self.pools if pool.stats().live_buffers]
        found += [name for name in os.listdir(self.folder) if name.startswith(".")]
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(str(self.folder)):
                    found.append(f"a descriptor of {target}")
        if gc.get_threshold() != self._gc_threshold:
            found.append("the collector's threshold")
        names = ("memferry-ahead", "memferry-save")
        return found + [thread.name for thread in threading.enumerate() if thread.name in names]

    def check_tidy(self):
        deadline = time.monotonic() + 5
        while found := self.leftovers():
            assert time.monotonic() < deadline, f"left behind: {found}"
            time.sleep(0.001)
            gc.collect()
        for pool in self.pools:
            pool.audit()

    def run(self, name):
        attempt = self.prepare(name)
        check(attempt, attempt.call())

    def calls_made(self, name, wires, *, trimmed=False):
        attempt = self.prepare(name)
        if trimmed:
            mf.trim()
        before = {wire: wire.calls for wire in wires}
        result = attempt.call()
        counts = {wire: wire.calls - calls for wire, calls in before.items()}
        check(attempt, result)
        return counts


def spread_over(count, usual):
    """Some of the numbers from 1 to `count`: `usual` of them, or as many as FAULT_POINTS says."""
    points = min(count, int(os.environ.get("FAULT_POINTS", usual)))
    return sorted({round(nth) for nth in np.linspace(1, count, points)})


@contextmanager
def noting(circumstance):
    try:
        yield
    except BaseException as error:
        error.add_note(circumstance)
        raise


def check(attempt, result):
    _compare(attempt.outcome(result), attempt.expected)


def _compare(actual, expected):
    if isinstance(expected, np.ndarray):
        assert_same(actual if isinstance(actual, np.ndarray) else mf.to_host(actual), expected)
    elif isinstance(expected, dict | list):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            _compare(actual[key], expected[key])
    else:
        assert actual == expected


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


def of_each_size(function):
    for name, nbytes in (("tiny", TINY), ("small", SMALL), ("bulk", BULK)):
        OPERATIONS[f"{function.__name__}_{name}"] = lambda bench, n=nbytes: function(bench, bench.data(n))
    OPERATIONS[f"{function.__name__}_tree"] = lambda bench: function(bench, bench.tree())


@of_each_size
def to_device(bench, data):
    return Attempt(lambda: mf.to_device(data), data)


@of_each_size
def to_host(bench, data):
    arrays = mf.to_device(data)
    return Attempt(lambda: mf.to_host(arrays), data)


@of_each_size
def round_trip_unwaited(bench, data):
    def call():
        arrays = mf.to_device(data, wait=False).wait(bench.stream)
        return mf.to_host(arrays, stream=bench.stream, wait=False).result()

    return Attempt(call, data)


@operation
def round_trip_pinned(bench):
    data = bench.data(SMALL)

    def call():
        source = mf.pinned_empty(SMALL, "uint8")
        source[:] = data
        return mf.to_host(mf.to_device(source), pinned=True)

    return Attempt(call, data)


@operation
def copy_chain(bench):
    data, out = bench.data(SMALL), np.zeros(SMALL, np.uint8)
    first, second = mf.empty(SMALL, "uint8"), mf.empty(SMALL, "uint8", stream=bench.stream)

    def call():
        transfers = [mf.copy(first, data), mf.copy(second, first), mf.copy(out, second)]
        return [transfer.result() for transfer in transfers]

    return Attempt(call, [data] * 3)


@operation
def zeros(bench):
    mf.to_device(bench.data(SMALL), stream=bench.stream)
    return Attempt(lambda: mf.zeros(SMALL, "uint8", stream=bench.stream), np.zeros(SMALL, np.uint8))


@operation
def allocate_and_trim(bench):
    def call():
        other = bench.device.stream()
        for resource in (
            mf.Pool(mf.DeviceMemory(), initial_bytes="2MiB"),
            mf.BucketPool(mf.DriverPool()),
            mf.Binning([256], mf.Pool(mf.PinnedMemory())),
            mf.Limit(mf.Pool(mf.HostMemory()), "8MiB"),
        ):
            try:
                for nbytes in (200, 3 * KiB):
                    with resource.allocate(nbytes, bench.stream) as buffer:
                        buffer.record_stream(other)
                resource.trim()
            finally:
                buffer = None
                assert not resource.stats().live_buffers

    return Attempt(call, None)


@operation
def read(bench):
    path = bench.file("raw", bench.data(BULK).tofile)
    return Attempt(lambda: mf.read(path, offset=5), bench.data(BULK)[5:])


@operation
def load(bench):
    path = bench.file("tree.safetensors", lambda path: mf.save(path, bench.tree()))
    return Attempt(lambda: mf.load(path, bench.device), bench.tree())


@operation
def load_npy_on_host(bench):
    path = bench.file("array.npy", lambda path: np.save(path, bench.data(SMALL)))
    return Attempt(lambda: mf.load(path, framework="numpy"), bench.data(SMALL))


@operation
def inspect(bench):
    path = bench.file("tree.safetensors", lambda path: mf.save(path, bench.tree()))
    return Attempt(lambda: sorted(mf.inspect(path).names), sorted(bench.tree()))


def _replacing(path, call, expected, read_back):
    """After a failure, the file must be the old one or the whole new one."""
    path.write_bytes(b"old")

    def after_failure():
        if path.read_bytes() != b"old":
            _compare(read_back(path), expected)

    return Attempt(call, expected, lambda _: read_back(path), after_failure)


@operation
def write(bench):
    path, array = bench.folder / "written", mf.to_device(bench.data(SMALL))
    read_back = functools.partial(np.fromfile, dtype=np.uint8)
    return _replacing(path, lambda: mf.write(path, array), bench.data(SMALL), read_back)


@operation
def write_in_place(bench):
    path, data = bench.folder / "patched", bench.data(SMALL)
    return Attempt(lambda: mf.write(path, data, offset=7), data, lambda _: np.fromfile(path, np.uint8)[7:])


@operation
def save(bench):
    path, arrays = bench.folder / "saved.safetensors", mf.to_device(bench.tree())
    return _replacing(path, lambda: mf.save(path, arrays), bench.tree(), mf.load)


@operation
def save_unwaited(bench):
    path, array = bench.folder / "saved.npy", mf.to_device(bench.data(SMALL))
    return _replacing(path, lambda: mf.save(path, array, wait=False).result(), bench.data(SMALL), mf.load)


@operation
def read_parquet(bench):
    def outcome(table):
        return {name: table[name].data for name in "ab"}

    return Attempt(functools.partial(mf.read_parquet, bench.parquet()), bench.table(), outcome)


@operation
def loader(bench):
    path = bench.parquet()
    expected = [
        {name: half[at : at + 1000] for name, half in bench.table().items()} for at in (0, 1000, 2000)
    ]
    return Attempt(lambda: list(mf.Loader(path, 1000, framework=None)), expected)


@operation
def prefetch(bench):
    batches = [bench.data(TINY), bench.tree(), bench.data(SMALL)]
    return Attempt(lambda: list(mf.prefetch(iter(batches))), batches)


@operation
def record(bench):
    data = bench.data(TINY)

    def call():
        with mf.Recorder(mf.get_resource(), bench.folder / "trace") as recorder, mf.using(recorder):
            return mf.to_device(data)

    return Attempt(call, data)
