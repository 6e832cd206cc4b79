import json
import shutil
from functools import partial
from itertools import islice

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_support import flat, ids_of, numbered, on_host

import memferry as mf
from memferry.loader.reading import Reader


def bags(ids):
    return {"bag": pa.array([[id] * (id % 3) for id in ids], pa.list_(pa.int64()))}


@pytest.fixture
def source(tmp_path):
    return numbered(tmp_path / "data", [3] * 30, [11, 1], [2] * 30 + [1], extra=bags)


def restored(make, state):
    loader = make()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def contents(batches):
    return [[array.tolist() for array in (batch["id"], *batch["bag"])] for batch in map(on_host, batches)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"rank": 1, "world_size": 2}, {"filters": [("id", ">", 20)]}]
)
def test_a_state_resumes_at_the_exact_batch(device, source, shuffle, options):
    def make():
        return mf.Loader(source, 27, shuffle=shuffle, seed=3, **options)

    loader = make()
    loader.set_epoch(4)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        states.append(loader.state_dict())
        batches += contents([batch])
    after_the_loop, following = loader.state_dict(), contents(loader)
    for done, state in enumerate(states):
        resumed = restored(make, state)
        assert resumed.state_dict() == state
        assert (contents(resumed), len(resumed)) == (batches[done:], len(batches))
    assert contents(resumed) == contents(restored(make, after_the_loop)) == following


@settings(max_examples=40)
@given(
    groups=st.lists(st.integers(1, 90), min_size=3, max_size=8),
    batch_size=st.integers(2, 25),
    world_size=st.integers(1, 3),
    max_bytes=st.integers(12_000, 40_000),
    shuffle=st.booleans(),
    done=st.integers(0, 9),
)
def test_any_job_sees_each_row_once_across_a_restart(
    device, tmp_path_factory, groups, batch_size, world_size, max_bytes, shuffle, done
):
    source = numbered(tmp_path_factory.mktemp("job"), groups, extra=bags)
    options = {"world_size": world_size, "max_bytes": max_bytes, "shuffle": shuffle}
    batches = []
    for rank in range(world_size):
        make = partial(mf.Loader, source, batch_size, rank=rank, **options)
        loader = make()
        batches += contents(islice(loader, min(done, len(loader))))
        batches += contents(restored(make, loader.state_dict()))
    assert len(batches) == world_size * len(loader)
    assert sorted(flat(ids for ids, _, _ in batches)) == list(range(sum(groups)))
    assert all(values == flat(bags(ids)["bag"].to_pylist()) for ids, values, _ in batches)


def test_resuming_twice_in_a_row(device, source):
    def make():
        return mf.Loader(source, 8, shuffle=True)

    loader, seen = make(), []
    for count in (3, 0, 1, 9, 100):
        seen += ids_of(islice(loader, count))
        loader = restored(make, loader.state_dict())
    assert seen == ids_of(make())


def test_set_epoch_keeps_a_restored_position_only_for_its_epoch(cpu, source):
    def make():
        return mf.Loader(source, 8, shuffle=True)

    loader = make()
    epochs = [ids_of(loader), ids_of(loader)]
    for done in (5, len(loader)):
        loader.set_epoch(0)
        list(islice(loader, done))
        for epoch, expected in enumerate([epochs[0][done:], epochs[1]]):
            resumed = restored(make, loader.state_dict())
            iter(resumed)  # as some trainers do before they begin
            resumed.sampler.set_epoch(epoch)
            assert ids_of(resumed) == expected


def test_set_epoch_forgets_a_pass_that_was_left_but_not_one_under_way(cpu, source):
    loader = mf.Loader(source, 8)
    next(iter(loader))
    loader.set_epoch(0)
    assert loader.state_dict()["batches"] == 0
    for delivered, _ in enumerate(islice(loader, 3), 1):
        loader.set_epoch(0)
        assert loader.state_dict()["batches"] == delivered


def test_a_pass_under_way_does_not_move_a_loaded_position(cpu, source):
    loader = mf.Loader(source, 8)
    earlier = iter(loader)
    next(earlier)
    state = loader.state_dict()
    next(earlier)
    loader.load_state_dict(state)
    list(earlier)
    assert flat(ids_of(loader)) == list(range(8, 163))


def test_the_state_is_the_same_on_every_rank(cpu, source):
    loaders = [mf.Loader(source, 8, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    for loader in loaders:
        list(islice(loader, 4))
    assert loaders[0].state_dict() == loaders[1].state_dict() == loaders[2].state_dict()
    assert len(json.dumps(loaders[0].state_dict())) < 250


@pytest.mark.parametrize("shuffle", [False, True])
def test_what_was_consumed_is_not_decoded_again(cpu, tmp_path, monkeypatch, shuffle):
    loader = mf.Loader(numbered(tmp_path, [10] * 128), 10, shuffle=shuffle)
    consumed = set(flat(ids_of(islice(loader, 112))))
    loader.load_state_dict(loader.state_dict())
    read, groups = Reader.read, []
    monkeypatch.setattr(
        Reader, "read", lambda self, pieces, *rest: groups.extend(pieces) or read(self, pieces, *rest)
    )
    assert set(flat(ids_of(loader))) == set(range(1280)) - consumed
    assert len(groups) == 16


def test_a_copy_with_other_columns_and_more_room_carries_on(cpu, tmp_path):
    source = numbered(tmp_path / "data", [500] * 20, extra=lambda ids: {"more": ids})
    loader = mf.Loader(source, 50, shuffle=True, max_bytes="64KiB")
    expected = ids_of(loader)[33:]
    loader.set_epoch(0)
    list(islice(loader, 33))
    roomy = mf.Loader(shutil.copytree(source, tmp_path / "copy"), 50, columns=["id"], shuffle=True)
    too_wide = roomy.state_dict()
    roomy.load_state_dict(loader.state_dict())
    assert ids_of(roomy) == expected
    with pytest.raises(ValueError, match="raise max_bytes"):
        loader.load_state_dict(too_wide)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 9}, "batch_size=8"),
        ({"rank": 0, "world_size": 2}, "world_size=1"),
        ({"seed": 1}, "seed=0"),
        ({"shuffle": True}, "shuffle=False"),
        ({"drop_last": True}, "drop_last=False"),
        ({"filters": [("id", ">", 0)]}, "another data set"),
    ],
)
def test_another_order_is_refused(cpu, source, options, cause):
    state = mf.Loader(source, 8).state_dict()
    with pytest.raises(ValueError, match=cause):
        mf.Loader(source, **{"batch_size": 8, **options}).load_state_dict(state)


def test_other_values_in_a_file_of_the_same_size_are_refused(cpu, tmp_path):
    first, second = (
        numbered(tmp_path / str(at), [9], extra=lambda ids, at=at: {"x": ids + at}) for at in (1, 2)
    )
    assert (first / "part-000.parquet").stat().st_size == (second / "part-000.parquet").stat().st_size
    with pytest.raises(ValueError, match="another data set"):
        mf.Loader(second, 2).load_state_dict(mf.Loader(first, 2).state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: [], "no version"),
        (lambda state: state | {"version": 2}, "version 2"),
        (lambda state: {"version": 1}, "lacks"),
        (lambda state: state | {"batches": 99}, "counts 99"),
        (lambda state: state | {"epoch": -1}, "at least 0"),
    ],
)
def test_a_damaged_state_changes_nothing(cpu, source, change, cause):
    loader = mf.Loader(source, 8)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=cause):
        loader.load_state_dict(change(state))
    assert loader.state_dict() == state


@pytest.mark.parametrize("column", ["fold", "half"])
def test_a_filter_that_leaves_as_many_other_rows_is_refused(cpu, tmp_path, column):
    source = numbered(tmp_path, [10, 10], extra=lambda ids: {"fold": ids % 2, "half": ids // 10})
    first, second = (mf.Loader(source, 2, filters=[(column, "=", value)]) for value in (0, 1))
    with pytest.raises(ValueError, match="another data set"):
        second.load_state_dict(first.state_dict())


def test_a_renamed_partition_is_refused(cpu, tmp_path):
    folder = numbered(tmp_path / "label=0", [4])
    state = mf.Loader(tmp_path, 2).state_dict()
    folder.rename(tmp_path / "label=1")
    with pytest.raises(ValueError, match="another data set"):
        mf.Loader(tmp_path, 2).load_state_dict(state)
