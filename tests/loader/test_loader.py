import gc
import logging
import os
import pickle
import signal
import threading

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from loader_support import background_threads, flat, ids_of, numbered, on_host, used_bytes
from support import MiB, eventually, run_python

import memferry as mf
from memferry.loader import budget, feed, for_jax, reading
from memferry.loader.reading import Reader
from memferry.testing import paused


def wide(ids):
    return {"vector": pa.FixedSizeListArray.from_arrays(np.repeat(ids, 64).astype(np.float32), 64)}


def ragged(ids):
    offsets = np.r_[0, np.cumsum(ids % 8)].astype(np.int32)
    return {"bag": pa.ListArray.from_arrays(offsets, np.repeat(ids, ids % 8))}


@pytest.fixture
def small(tmp_path):
    return numbered(tmp_path / "small", [30, 0, 7], [], [100, 1, 62], extra=ragged)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """28 MiB in 100 row groups."""
    return numbered(
        tmp_path_factory.mktemp("large"), *[[1000] * 25] * 4, extra=lambda ids: wide(ids) | ragged(ids)
    )


def test_rows_come_in_the_files_order(device, small):
    loader = mf.Loader(small, 64)
    assert (len(loader), loader.num_rows) == (4, 200)
    assert ids_of(loader) == [list(range(start, min(start + 64, 200))) for start in range(0, 200, 64)]
    assert flat(ids_of(mf.Loader(small, 64, drop_last=True))) == list(range(192))
    assert ids_of(mf.Loader(small, 10**12)) == [list(range(200))]


@pytest.mark.parametrize("framework", ["torch", "numpy", "cupy", "jax", None])
@pytest.mark.parametrize("batch_size", [33, 64, 500])
def test_each_framework_gets_its_own_arrays(device, small, framework, batch_size):
    if framework == {"cpu": "cupy", "cuda": "numpy"}[device.kind]:
        with pytest.raises((ValueError, ImportError), match=framework):
            mf.Loader(small, 8, framework=framework)
        return
    columns = {name: mf.Feature(name, dtype="int32") for name in ("id", "bag")}
    batches = list(mf.Loader(small, batch_size, columns=columns, shuffle=True, framework=framework))
    expected = type(mf.zeros(1, "int32", framework=framework))
    assert {type(array) for batch in batches for array in (batch["id"], *batch["bag"])} == {expected}
    assert sorted(flat(ids_of(batches))) == list(range(200))
    for batch in map(on_host, batches):
        ids, (values, offsets) = batch["id"], batch["bag"]
        assert values.tolist() == np.repeat(ids, ids % 8).tolist()
        assert offsets.tolist() == (np.cumsum(ids % 8) - ids % 8).tolist()


def test_a_long_epoch_is_split_by_jax_itself(device, small, monkeypatch):
    columns = {name: mf.Feature(name, dtype="int32") for name in ("id", "bag")}
    monkeypatch.setattr(for_jax, "FEWEST_BATCHES_TO_SPLIT", 1)
    split, splits = for_jax.split, []
    monkeypatch.setattr(for_jax, "split", lambda *arguments: splits.append(1) or split(*arguments))
    batches, expected = (
        on_host(list(mf.Loader(small, 7, columns=columns, shuffle=True, framework=framework)))
        for framework in ("jax", "torch")
    )
    np.testing.assert_equal(batches, expected)
    assert splits


def test_jax_is_never_narrowed_silently(cpu, small):
    with pytest.raises(TypeError, match=r"'id'.*narrow.*dtype="):
        mf.Loader(small, 8, framework="jax")
    with jax.enable_x64(True):
        batch = next(iter(mf.Loader(small, 8, framework="jax")))
    assert batch["id"].dtype == batch["bag"][1].dtype == np.int64


def test_embedding_bag_takes_a_list_column(device, small):
    weights = torch.arange(200.0, device=device.name)[:, None]
    for batch in mf.Loader(small, 50, shuffle=True):
        values, offsets = batch["bag"]
        sums = torch.nn.functional.embedding_bag(values, weights, offsets, mode="sum")
        assert sums[:, 0].tolist() == (batch["id"] * (batch["id"] % 8)).tolist()


def test_changing_one_batch_in_place_spoils_no_other(device, small):
    first, second, *_ = mf.Loader(small, 4, columns={"x": mf.Feature("id", dtype="float32")})
    weight = torch.ones(4, device=device.name, requires_grad=True)
    loss = (first["x"] * weight).sum()
    second["x"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [0, 1, 2, 3]


def test_each_full_pass_has_a_new_order(device, small):
    loader, other = (mf.Loader(small, 16, shuffle=True, seed=seed) for seed in (1, 2))
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(200))
    assert len({tuple(flat(order)) for order in (first, second, ids_of(other))}) == 3
    loader.set_epoch(0)
    assert ids_of([next(iter(loader))]) == first[:1]
    assert ids_of(loader) == first, "a pass that was left starts again"
    assert ids_of(batch for _, batch in zip(range(len(loader)), loader, strict=False)) == second
    assert ids_of(loader) not in (first, second), "a pass is full once its last batch is taken"


def test_a_peek_does_not_disturb_a_pass(device, small):
    loader, seen = mf.Loader(small, 16, shuffle=True), []
    for batch in loader:
        seen += ids_of([batch])
        if len(seen) == 3:
            assert ids_of([next(iter(loader))]) == seen[:1]
    assert (sorted(flat(seen)), loader.epoch) == (list(range(200)), 1)


def test_drop_last_drops_other_rows_in_each_epoch(device, tmp_path):
    loader = mf.Loader(numbered(tmp_path, [100]), 30, shuffle=True, drop_last=True)
    assert len(set(flat(flat(ids_of(loader) for _ in range(5))))) == 100


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ([1000] * 200, {}),
        ([1000] * 200, {"rank": 2, "world_size": 4}),
        ([200_000], {"rank": 0, "world_size": 2}),
        ([200_000], {"max_bytes": "2MiB"}),
    ],
)
def test_a_file_sorted_by_label_gives_mixed_batches(device, tmp_path, groups, options):
    loader = mf.Loader(numbered(tmp_path, groups), 1000, shuffle=True, **options)
    labels = np.array(ids_of(loader)) // 20_000
    shares = np.stack([(labels == label).mean(axis=1) for label in range(10)])
    assert shares.min() > 0.01, "every batch has all ten labels"
    assert shares.std() < 0.04  # 0.0095 for a perfect shuffle, and 0.3 for none


@pytest.mark.parametrize("shuffle", [False, True])
def test_filters_leave_len_and_the_ranks_exact(device, tmp_path, shuffle):
    source = numbered(tmp_path, [50, 50], [300], extra=lambda ids: {"kind": ids % 3} | ragged(ids))
    options = {"filters": [("kind", "=", 1), ("id", ">", 60)], "columns": ["id", "bag"], "shuffle": shuffle}
    loaders = [mf.Loader(source, 10, rank=rank, world_size=3, **options) for rank in range(3)]
    batches = [ids_of(loader) for loader in loaders]
    assert list(map(len, batches)) == list(map(len, loaders)) == [4, 4, 4]
    assert sorted(flat(flat(batches))) == list(range(61, 400, 3))


def test_partitions_and_columns_that_a_file_lacks(device, tmp_path):
    (tmp_path / "day=1").mkdir(), (tmp_path / "day=2").mkdir()
    numbered(tmp_path / "day=1" / "land=se", [2])
    numbered(tmp_path / "day=2" / "land=no", [1], extra=lambda ids: {"new": ids + 5})
    columns = {"x": ["day", "new"], "land": mf.Feature("land", vocabulary=["no", "se"])}
    (batch,) = mf.Loader(tmp_path, 8, columns=columns, fill=-1)
    assert (batch["x"].tolist(), batch["land"].tolist()) == ([[1, -1], [1, -1], [2, 5]], [1, 1, 0])


def test_a_transform_gets_device_arrays(device, small):
    loader = mf.Loader(small, 150, transform=lambda batch: (batch["id"].device.type, batch["id"] * 2))
    assert [(kind, ids[-1].item()) for kind, ids in loader] == [(device.kind, 298), (device.kind, 398)]


@pytest.mark.parametrize(("max_bytes", "batch_size"), [(6 * MiB, 100), (6 * MiB, 2000), (MiB, 64)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_stays_within_the_budget_and_flat(device, large, max_bytes, batch_size, shuffle):
    options = {"rank": 1, "world_size": 3, "shuffle": shuffle, "framework": None}
    loader = mf.Loader(large, batch_size, max_bytes=max_bytes, **options)
    for _ in range(2):
        with mf.using(mf.Statistics(mf.get_resource(device))) as counted:
            assert len(set(flat(ids_of(loader)))) == 33_333
        assert max_bytes // 4 < counted.stats().peak_bytes <= max_bytes
        eventually(lambda: used_bytes(device) == 0)


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 3, "shuffle": True}])
def test_long_strings_are_not_held_for_a_whole_window(cpu, tmp_path, monkeypatch, options):
    source = numbered(tmp_path, [100] * 16, extra=lambda ids: {"text": [f"{id:1000}" for id in ids]})
    columns = {"id": "id", "text": mf.Feature("text", vocabulary=[f"{id:1000}" for id in range(1600)])}
    decode, sizes = reading.decode_on_host, []

    def measured(*arguments):
        decoded = decode(*arguments)
        sizes.append(decoded["text"].nbytes)
        return decoded

    monkeypatch.setattr(reading, "decode_on_host", measured)
    for batch in mf.Loader(source, 100, columns=columns, max_bytes=MiB, **options):
        assert batch["text"].tolist() == batch["id"].tolist()
    assert max(sizes) <= MiB // 4


def test_the_default_budget_suits_a_small_device(cpu, large):
    mf.configure(cpu_capacity="16MiB")
    mf.set_resource(mf.DeviceMemory(cpu))
    assert sum(len(batch["id"]) for batch in mf.Loader(large, 500, shuffle=True)) == 100_000


def test_windows_that_are_recycled_go_back_at_the_end(device, large, monkeypatch):
    monkeypatch.setattr(budget, "SMALLEST_RECYCLED_BYTES", 0)
    assert flat(ids_of(mf.Loader(large, 5000, framework=None))) == list(range(100_000))
    eventually(lambda: used_bytes(device) == 0)


def test_a_row_group_beyond_the_budget_is_read_in_parts(device, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "memferry"):
        loader = mf.Loader(
            numbered(tmp_path, [9000 + len(device.name)], extra=wide), 50, max_bytes=MiB, framework=None
        )
    assert "raise max_bytes" in caplog.text
    assert flat(ids_of(loader)) == list(range(loader.num_rows))
    assert mf.get_resource(device).stats().peak_bytes <= MiB


def test_a_kept_batch_is_never_overwritten(device, large):
    loader = mf.Loader(large, 512, shuffle=True, max_bytes="8MiB", rank=0, world_size=2)
    kept = [(batch, on_host(batch["id"]).copy()) for index, batch in enumerate(loader) if index % 9 == 0]
    assert sum(1 for _ in loader) == len(loader)
    for batch, ids in kept:
        assert batch["id"].tolist() == batch["vector"][:, -1].tolist() == ids.tolist()


def test_batches_wait_for_a_busy_stream_before_they_are_reused(gpu, large):
    loader, side = mf.Loader(large, 500, columns=["id"], max_bytes="256KiB"), torch.cuda.Stream()
    sums = []
    for index, batch in enumerate(_taken_on(loader, [side, torch.cuda.default_stream(), side])):
        torch.cuda._sleep(1_000_000 * (index % 3 == 0))
        sums.append(batch["id"].sum())
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == np.arange(100_000).reshape(-1, 500).sum(1).tolist()


def _taken_on(loader, streams):
    batches = iter(loader)
    for index in range(len(loader)):
        with torch.cuda.stream(streams[index % len(streams)]):
            yield next(batches)


def test_the_first_batch_does_not_wait_for_the_training_stream(device, small):
    loader = mf.Loader(small, 8, framework=None)
    assert ids_of(loader)[0] == list(range(8))  # loading a kernel can wait for the whole device
    with paused(device.default_stream):
        batch = next(iter(loader))
    assert ids_of([batch]) == [list(range(8))]


def test_a_gpu_with_no_kernels_gets_batches_from_the_host(gpu, small, monkeypatch):
    expected = [on_host(batch) for batch in mf.Loader(small, 7, shuffle=True)]
    monkeypatch.setattr(feed, "obstacle_on", lambda device: "Triton is not installed")
    batches = list(mf.Loader(small, 7, shuffle=True))
    assert all(batch["id"].is_cuda for batch in batches)
    np.testing.assert_equal(on_host(batches), expected)


def _break(loader):
    for _ in loader:
        break


def _drop(loader):
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


def _raise(loader):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        for batch in loader:
            del batch
            raise ZeroDivisionError


@pytest.mark.parametrize("leave", [_break, _drop, _raise])
def test_leaving_a_pass_stops_the_thread_and_frees_the_memory(device, large, leave):
    loader = mf.Loader(large, 100, max_bytes="4MiB", framework=None)
    leave(loader)
    assert not background_threads()
    eventually(lambda: used_bytes(device) == 0)


def test_ctrl_c_interrupts_a_wait(device, small, monkeypatch):
    read, release = Reader.read, threading.Event()

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(0.3)
        return read(*arguments)

    monkeypatch.setattr(Reader, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(mf.Loader(small, 8))
    eventually(lambda: not background_threads())


def test_a_damaged_file_fails_in_the_loop_after_the_batches_before_it(device, tmp_path):
    source = numbered(tmp_path, [100] * 40, [100])
    loader, seen = mf.Loader(source, 10, framework=None), []
    (source / "part-001.parquet").write_bytes(b"gone")
    with pytest.raises(mf.FormatError, match="part-001") as caught:  # noqa: PT012
        for batch in loader:
            seen += flat(ids_of([batch]))
    assert seen == list(range(10 * loader.state_dict()["batches"])) != []
    assert not background_threads()
    assert used_bytes(device) < 4000, f"{caught.value!r} holds on to more than the last batches"


def test_counters_name_the_stage_that_was_waited_for(device, tmp_path, monkeypatch):
    loader, read = mf.Loader(numbered(tmp_path, [10] * 64), 10), Reader.read
    monkeypatch.setattr(Reader, "read", lambda *arguments: (threading.Event().wait(0.1), read(*arguments))[1])
    assert len(list(loader)) == 64
    stats = loader.stats()
    assert (stats.batches, max(stats.waited_on, key=stats.waited_on.get)) == (64, "read")
    assert stats.waits > 0 < stats.startup_s
    assert stats.waited_s == sum(stats.waited_on.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ["Idd"]}, "did you mean 'id'"),
        ({"columns": {"x": ["id", "reel"]}}, "did you mean 'real'"),
        ({"columns": "id"}, "list of names"),
        ({"columns": []}, "columns is empty"),
        ({"columns": ["real", mf.Feature("id")]}, "needs a name"),
        ({"columns": mf.Feature("id")}, "needs a name"),
        ({"columns": {"x": mf.Feature("real", dtype="float16")}, "fill": 1e9}, "does not suit"),
        ({"columns": None}, "'word' holds strings"),
        ({"columns": ["pair"]}, "'pair' is struct"),
        ({"columns": {"x": ["id", "list"]}}, "cannot be stacked"),
        ({"columns": {"x": ["id", "huge"]}}, "no integer type holds"),
        ({"columns": {"x": mf.Feature("id", pad_to=2)}}, "pad_to is for a list"),
        ({"columns": {"x": mf.Feature("real", hash_buckets=2)}}, "'real' is double"),
        ({"columns": {"x": mf.Feature("word", hash_buckets=300, dtype="uint8")}}, "up to 299"),
        ({"columns": {"x": mf.Feature("word", vocabulary=[1])}}, "its vocabulary must be too"),
        ({"columns": {"x": mf.Feature("id", fill=0.5)}}, "fill=0.5 does not suit"),
        ({"columns": {"x": mf.Feature("real", dtype="float16", fill=1e9)}}, "does not suit"),
        ({"columns": {"x": mf.Feature("id", vocabulary=["1"])}}, "its vocabulary must be too"),
        ({"fill": {"di": 0}}, "no column 'di'"),
        ({"filters": [("id", ">", 99)]}, "no row passes"),
        ({"rank": 0, "world_size": 4}, r"fewer rows \(3\) than ranks \(4\)"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "needs rank="),
        ({"max_bytes": 16}, "max_bytes is 16.*at least"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.0}, "whole number"),
        ({"seed": None}, "whole number"),
        ({"transform": 3}, "must be a function"),
        ({"framework": "tensorflow"}, "framework must be"),
    ],
)
def test_bad_input_is_refused_before_training(cpu, tmp_path, options, cause):
    table = {"id": [1, 2, 3], "real": [0.5] * 3, "word": ["a"] * 3, "list": [[1]] * 3, "pair": [{"a": 1}] * 3}
    pq.write_table(pa.table(table | {"huge": np.ones(3, np.uint64)}), tmp_path / "t.parquet")
    with pytest.raises((ValueError, TypeError), match=cause):
        mf.Loader(tmp_path, **{"batch_size": 2, "columns": ["id"], **options})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": []}, "at least one"),
        ({"names": {"a", "b"}}, "name or a list"),
        ({"dtype": "complex64"}, "dtype must be"),
        ({"pad_to": 0}, "at least 1"),
        ({"hash_buckets": 2**63}, "must be below"),
        ({"vocabulary": {"a", "b"}}, "not a set"),
        ({"vocabulary": ["a", "b", "a"]}, "'a' more than once"),
        ({"vocabulary": []}, "is empty"),
    ],
)
def test_bad_features(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mf.Feature(**{"names": "a", **options})


def test_pickling_says_what_to_do_instead(cpu, small):
    with pytest.raises(TypeError, match="make one for each rank"):
        pickle.dumps(mf.Loader(small, 8))


def test_an_empty_source(cpu, tmp_path):
    with pytest.raises(FileNotFoundError, match="No Parquet files"):
        mf.Loader(tmp_path, 2)
    with pytest.raises(ValueError, match="empty: it has no rows"):
        mf.Loader(numbered(tmp_path, [0]), 2)
    with pytest.warns(UserWarning, match="drops all 3 rows"):
        loader = mf.Loader(numbered(tmp_path, [3]), 4, drop_last=True)
    assert (len(loader), list(loader)) == (0, [])


def test_it_needs_neither_pytorch_nor_triton_and_exits_in_mid_pass(large):
    code = f"""
        import sys
        sys.modules["torch"] = sys.modules["triton"] = None
        import memferry as mf
        batches = iter(mf.Loader({str(large)!r}, 3, max_bytes="8MiB", device="cpu", framework="numpy"))
        print(next(batches)["id"])
    """
    assert run_python(code) == "[0 1 2]"
