import gc
import os
import signal
import threading
from collections import UserDict, namedtuple
from itertools import count, islice

import numpy as np
import pytest
import torch
from loader_support import background_threads, ids_of, numbered, on_host, used_bytes
from support import MiB, eventually, run_python
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import memferry as mf
from memferry.loader import ahead
from memferry.testing import paused

Pair = namedtuple("Pair", "image name")


class Counter:
    """A source with state, which hands out the very dict that it goes on changing."""

    def __init__(self, length):
        self.length, self.state = length, {"next": 0}

    def __iter__(self):
        while self.state["next"] < self.length:
            self.state["next"] += 1
            yield {"id": np.array([self.state["next"] - 1])}
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


@pytest.fixture(params=[list, iter])
def source_of(request):
    """The loop copies a list's small batches itself; an iterator's go through the thread."""
    return request.param


def test_structure_and_other_leaves_are_kept(device, source_of):
    words, objects = np.array(["a", "b"]), np.array([None, 1])
    batches = [
        {"pair": Pair(np.ones(3), "cat"), "tensor": torch.arange(2), "words": words, "objects": objects}
    ]
    first, *rest = mf.prefetch(source_of([*batches, [1, 2], "text", None, np.arange(4)]))
    assert (type(first["pair"]), first["pair"].name, first["pair"].image.device) == (Pair, "cat", device)
    assert (first["tensor"].device.type, first["tensor"].tolist()) == (device.kind, [0, 1])
    assert first["words"] is words
    assert first["objects"] is objects
    assert (rest[:3], on_host(rest[3]).tolist()) == ([[1, 2], "text", None], [0, 1, 2, 3])


@pytest.mark.parametrize("framework", [None, "torch"])
@pytest.mark.parametrize("dtype", [str, object, "datetime64[D]"])
def test_arrays_that_are_not_numbers_stay_on_the_host_at_any_depth(device, dtype, framework, source_of):
    days = np.array(["2020-01-01"], dtype)
    source = UserDict(pair=Pair(np.ones(1), days), more=[{"days": days}])
    (batch,) = mf.prefetch(source_of([source]), framework=framework)
    assert (type(batch), type(batch["pair"])) == (UserDict, Pair)
    assert not isinstance(batch["pair"].image, np.ndarray)
    assert batch["pair"].name is batch["more"][0]["days"] is source["pair"].name is days


def test_a_batch_that_contains_itself_is_refused(cpu, source_of):
    batch = [np.ones(1)]
    batch += [batch, batch]
    with pytest.raises(RecursionError, match="contains itself"):
        list(mf.prefetch(source_of([batch])))


def test_a_transform_cannot_end_the_pass_silently(cpu):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(mf.prefetch([np.ones(1)], transform=lambda batch: next(iter([]))))


@pytest.mark.parametrize("framework", ["torch", "jax", "cupy"])
def test_a_framework_and_a_transform(device, framework, source_of):
    if (framework, device.kind) == ("cupy", "cpu"):
        pytest.skip("needs a GPU")
    batches = mf.prefetch(
        source_of([np.float32([1, 2])] * 3), framework=framework, transform=lambda array: array * 2
    )
    assert [array.tolist() for array in batches] == [[2, 4]] * 3


def test_a_source_may_reuse_its_array_and_the_loop_may_keep_its_batches(device):
    def refilled():
        array = np.empty(3 * MiB, np.uint8)
        for value in range(12):
            array[:] = value
            yield array

    assert [set(np.unique(on_host(batch))) for batch in list(mf.prefetch(refilled()))] == [
        {at} for at in range(12)
    ]


@pytest.mark.parametrize("kind", ["pageable", "pinned", "device"])
def test_a_busy_stream_needs_no_record_stream(gpu, kind):
    def source():
        for value in range(24):
            batch = torch.full((MiB,), value, device="cuda" if kind == "device" else "cpu")
            yield batch.pin_memory() if kind == "pinned" else batch

    sums = []
    torch.cuda.reset_peak_memory_stats()
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in mf.prefetch(source()):
            torch.cuda._sleep(5_000_000)
            sums.append(batch.sum())
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [value * MiB for value in range(24)]
    assert torch.cuda.max_memory_reserved() - reserved < 14 * 8 * MiB, "it ran far ahead of the device"


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:.*worker processes")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_is_forwarded_and_runs_again_each_epoch(device, workers):
    dataset = TensorDataset(torch.arange(20))
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    source = DataLoader(dataset, 8, sampler=sampler, num_workers=workers)
    batches = mf.prefetch(source)
    assert (len(batches), batches.dataset, batches.sampler, batches.batch_size) == (3, dataset, sampler, 8)
    assert not hasattr(batches, "state_dict")
    orders = []
    for epoch in range(2):
        batches.set_epoch(epoch)
        orders.append([ids.tolist() for (ids,) in batches])
        assert orders[-1] == [ids.tolist() for (ids,) in source]
    assert orders[0] != orders[1]


def test_what_a_source_lacks_is_not_made_up(cpu):
    batches = mf.prefetch(iter([np.ones(1)]))
    assert batches
    assert not any(hasattr(batches, name) for name in ("dataset", "sampler", "set_epoch", "state_dict"))
    with pytest.raises(TypeError, match="len"):
        len(batches)
    assert len(list(batches)) == 1


@pytest.mark.parametrize("depth", [1, 3])
def test_it_reads_ahead_by_its_depth_and_saves_what_was_delivered(device, depth):
    source = Counter(10)
    batches = mf.prefetch(source, depth=depth)
    assert batches.state_dict() == {"next": 0}
    for delivered, _ in enumerate(batches, 1):
        if delivered == 4:
            eventually(lambda: source.state["next"] == 4 + depth)
            break
        assert batches.state_dict() == {"next": delivered}
    assert (batches.state_dict(), source.state) == ({"next": 4}, {"next": 4 + depth})
    resumed = mf.prefetch(Counter(10))
    resumed.load_state_dict(batches.state_dict())
    assert ids_of(resumed) == [[at] for at in range(4, 10)]
    assert resumed.state_dict() == {"next": 0}


def test_a_loader_can_be_wrapped_and_resumed(device, tmp_path):
    loader = mf.Loader(numbered(tmp_path, [50, 50]), 10, shuffle=True)
    batches, expected = mf.prefetch(loader), ids_of(loader)
    batches.set_epoch(0)
    seen = ids_of(islice(batches, 9))
    batches.load_state_dict(batches.state_dict())
    assert seen + ids_of(batches) == expected
    assert not background_threads()


def test_the_state_follows_set_epoch_after_a_loop_was_left(cpu, tmp_path):
    batches = mf.prefetch(mf.Loader(numbered(tmp_path, [100]), 10))
    assert len(list(islice(batches, 3))) == batches.state_dict()["batches"] == 3
    batches.set_epoch(1)
    assert (batches.state_dict()["epoch"], batches.state_dict()["batches"]) == (1, 0)


def test_an_error_arrives_after_the_batches_before_it(device):
    def failing():
        yield np.ones(1)
        raise OSError("the disk") from KeyError("why")

    batches = iter(mf.prefetch(failing()))
    assert on_host(next(batches)).tolist() == [1]
    with pytest.raises(OSError, match="the disk") as caught:
        next(batches)
    assert (caught.traceback[-1].name, type(caught.value.__cause__)) == ("failing", KeyError)
    assert not background_threads()


def endless():
    return (np.full(1000, value) for value in count())


def test_break_and_garbage_collection_stop_the_thread(device):
    batches = mf.prefetch(endless())
    for _ in batches:
        break
    cycle = [iter(mf.prefetch(endless()))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle, _
    gc.collect()
    eventually(lambda: not background_threads() and used_bytes(device) == 0)


def test_ctrl_c_is_not_held_up_by_a_source_that_blocks(device, monkeypatch):
    release = threading.Event()

    def blocked():
        os.kill(os.getpid(), signal.SIGINT)
        release.wait()
        yield np.ones(1)

    monkeypatch.setattr(ahead, "PATIENCE_S", 0.01)
    with pytest.raises(KeyboardInterrupt):
        list(mf.prefetch(blocked()))
    release.set()
    eventually(lambda: not background_threads())


def test_a_new_pass_ends_the_last_and_warns_if_that_loses_batches(cpu):
    source = iter([np.ones(1)] * 9)
    batches = mf.prefetch(source)
    first = iter(batches)
    next(first)
    eventually(lambda: source.__length_hint__() == 6)
    with pytest.warns(UserWarning, match="2 batches were read ahead"):
        assert len(list(batches)) == 6
    with pytest.raises(RuntimeError, match="ended by a newer one"):
        next(first)


def test_a_list_needs_no_thread_until_its_first_large_batch(device):
    source = [{"x": np.full(size, size), "name": np.array(["a"])} for size in (1, 2, MiB, 3, MiB + 1, 4)]
    prefetcher = mf.prefetch(source, transform=lambda batch: (batch["x"], batch["name"]))
    for _ in range(2):
        batches = iter(prefetcher)
        received = list(islice(batches, 2))
        assert not background_threads()
        received.append(next(batches))
        assert background_threads()
        for (values, name), sent in zip([*received, *batches], source, strict=True):
            assert np.array_equal(on_host(values), sent["x"])
            assert name is sent["name"]
    assert prefetcher.stats().batches == 12


@pytest.mark.parametrize("make", [mf.pinned_empty, mf.zeros])
def test_the_loop_leaves_copies_that_wait_for_its_stream_to_the_thread(device, make):
    batches = iter(mf.prefetch([make(4, "uint8")] * 5))
    next(batches)
    assert background_threads()
    batches.close()


@pytest.mark.parametrize("framework", [None, "numpy", "torch"])
def test_the_loop_is_not_held_up_by_a_busy_stream(cpu, framework, source_of):
    sent = [np.arange(size) for size in (4, 10_000)]
    with paused(cpu.default_stream):
        received = list(mf.prefetch(source_of(sent), framework=framework))
    assert all(map(np.array_equal, map(on_host, received), sent))


@pytest.mark.parametrize("count", [1, 3])
def test_a_new_pass_over_a_list_ends_the_last(cpu, count):
    batches = mf.prefetch([np.ones(1)] * count)
    first = iter(batches)
    next(first)
    assert len(list(batches)) == count
    with pytest.raises(RuntimeError, match="ended by a newer one"):
        next(first)


def test_counters_name_the_stage_that_was_waited_for(device):
    batches = mf.prefetch(np.array(threading.Event().wait(0.05)) for _ in range(4))
    assert len(list(batches)) == 4
    stats = batches.stats()
    assert (stats.batches, max(stats.waited_on, key=stats.waited_on.get)) == (4, "source")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"batches": 3}, "iterable"), ({"depth": 0}, "at least 1"), ({"framework": "x"}, "framework must be")],
)
def test_bad_options(cpu, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mf.prefetch(**{"batches": [], **options})


def test_it_needs_no_pyarrow_and_exits_in_mid_pass():
    code = """
        import itertools, sys
        sys.modules["pyarrow"] = None
        import numpy, memferry as mf
        batches = iter(mf.prefetch(itertools.repeat(numpy.ones(1 << 22))))
        print(next(batches).shape)
    """
    assert run_python(code) == "(4194304,)"


def test_the_exit_is_quiet_while_the_source_blocks():
    code = """
        import queue, sys
        import numpy, memferry as mf, memferry.loader.ahead
        memferry.loader.ahead.PATIENCE_S, sys.stderr = 0.01, sys.stdout
        waiting = queue.SimpleQueue()
        waiting.put(numpy.ones(3))
        batches = iter(mf.prefetch(iter(lambda: [waiting.get()], None)))
        next(batches)
    """
    assert run_python(code) == ""
