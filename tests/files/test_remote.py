import json

import fsspec
import numpy as np
import pytest
import torch
from pyarrow import fs
from support import MiB, assert_same, noise, run_python

import memferry as mf


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    filesystem.mkdir("/bucket")
    yield filesystem
    filesystem.rm("/bucket", recursive=True)


@pytest.fixture(params=["pyarrow", "fsspec"])
def remote(request, tmp_path, memory):
    """Options for a file system that has a folder named bucket."""
    (tmp_path / "bucket").mkdir()
    arrow = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    return {"filesystem": arrow if request.param == "pyarrow" else memory}


def test_a_checkpoint(device, remote):
    arrays = {"big": noise((3 * MiB + 1, 3), np.int16), **{f"s{n}": noise(n, seed=n) for n in range(40)}}
    mf.save("bucket/a b.safetensors", {"arrays": mf.to_device(arrays), "step": 3}, wait=False, **remote)
    calls = []
    loaded = mf.load("bucket/a b.safetensors", progress=lambda done, total: calls.append(done), **remote)
    assert (loaded["step"], calls[-1]) == (3, sum(array.nbytes for array in arrays.values()))
    assert len(calls) > 3
    for name, array in mf.to_host(loaded["arrays"]).items():
        assert_same(array, arrays[name])
    assert_same(
        mf.load("bucket", names=["arrays.s7"], framework="numpy", **remote)["arrays.s7"], arrays["s7"]
    )


def test_npy_and_raw_ranges(device, place, remote):
    array = noise((3000, 1001), np.int32)
    mf.save("bucket/a.npy", np.asfortranarray(array).astype(">i4"), **remote)
    out = torch.zeros(3000, 1001, dtype=torch.int32, device=place)
    for loaded in (mf.load("bucket/a.npy", **remote), mf.load("bucket/a.npy", out=out, **remote)):
        assert_same(mf.to_host(loaded, framework="numpy"), array)
    mf.write("bucket/raw.gz", b"0123456789", **remote)
    assert mf.to_host(mf.read("bucket/raw.gz", offset=2, nbytes=3, **remote)).tobytes() == b"234"
    with pytest.raises(ValueError, match="only as a whole"):
        mf.write("bucket/raw.gz", b"x", offset=1, **remote)
    with pytest.raises(FileNotFoundError, match="absent"):
        mf.load("bucket/absent.npy", **remote)


def test_shards(cpu, remote):
    for name in "ab":
        mf.save(f"bucket/{name}.safetensors", {name: np.full(2, ord(name))}, **remote)
    index = json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}})
    mf.write("bucket/model.safetensors.index.json", index.encode(), **remote)
    assert [array[0] for array in mf.load("bucket", framework="numpy", **remote).values()] == [97, 98]


def test_a_file_uri(cpu, npy):
    mf.save(npy.as_uri(), np.arange(3))
    assert mf.load(npy.as_uri(), framework="numpy").tolist() == np.load(npy).tolist() == [0, 1, 2]


# Whether an open file shows that it has shrunk depends on the release of fsspec.
@pytest.mark.parametrize(
    ("size", "message"), [(11, "raw was changed"), (9, "raw was changed|raw ends before .* cut short")]
)
def test_a_file_that_changes_during_the_read(cpu, memory, size, message):
    memory.pipe("/bucket/raw", bytes(10))
    with pytest.raises(mf.FormatError, match=message):
        mf.read("bucket/raw", filesystem=memory, progress=lambda *_: memory.pipe("/bucket/raw", bytes(size)))


def test_a_failed_upload_leaves_the_old_file_and_no_litter(cpu, memory, monkeypatch):
    def fail(*arguments):
        raise OSError("no room")

    memory.pipe("/bucket/raw", b"old")
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFile.write", fail)
    with pytest.raises(OSError, match=r"cannot write .*raw: .*no room"):
        mf.write("bucket/raw", b"new", filesystem=memory)
    assert memory.cat(memory.ls("/bucket", detail=False)) == {"/bucket/raw": b"old"}


def test_a_folder_is_not_written_to_as_a_file(cpu, remote):
    mf.write("bucket/raw", b"old", **remote)
    with pytest.raises(IsADirectoryError, match="bucket"):
        mf.write("bucket", b"new", **remote)


def test_a_folder_whose_name_looks_like_a_pattern(cpu, memory):
    memory.mkdir("/bucket/run[1]")
    mf.save("bucket/run[1]/a.safetensors", {"a": np.ones(1)}, wait=False, filesystem=memory)
    assert list(mf.load("bucket/run[1]/", filesystem=memory)) == ["a"]
    assert memory.find("/bucket") == ["/bucket/run[1]/a.safetensors"]


def test_a_read_after_the_main_thread_has_ended():
    printed = run_python("""
        import atexit, fsspec, memferry as mf
        memory = fsspec.filesystem("memory")
        mf.write("/raw", b"abc", filesystem=memory)
        atexit.register(lambda: print(mf.read("/raw", framework="numpy", filesystem=memory).tobytes()))
    """)
    assert printed == "b'abc'"
