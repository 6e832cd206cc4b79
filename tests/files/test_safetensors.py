import gc
import json
import os

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file as load_arrays
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file
from support import KiB, MiB, assert_same, noise

import memferry as mf
from memferry.cli.bench.disk import evict
from memferry.files.safetensors import NAMES


def handmade(header, data=b"", padding=0, separators=(",", ":")):
    text = (
        header if isinstance(header, str) else json.dumps(header, separators=separators, ensure_ascii=False)
    )
    text = text.encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


def assert_all_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, array in mf.to_host(loaded, framework="numpy").items():
        assert_same(array, mf.to_host(expected[name], framework="numpy"))


def test_every_dtype_to_and_from_the_library(device, path):
    tensors = {
        name: torch.from_numpy(noise((3, 16), bool if name == "bool" else np.uint8)).view(
            getattr(torch, name)
        )
        for name in [*NAMES.values(), "float4_e2m1fn_x2"]
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(2, 0, 3), 'naïve "name"\n': torch.ones(1)}
    save_file(tensors, path, {"author": "Zoë"})
    loaded = mf.load(path, framework="torch")
    assert {tensor.device.type for tensor in loaded.values()} == {device.kind}
    assert_all_same(loaded, tensors)
    assert_all_same(mf.load(path), tensors)
    mf.save(path, loaded, metadata=mf.inspect(path).metadata)
    assert_all_same(load_file(path), tensors)
    assert safetensors.safe_open(path, "pt").metadata()["author"] == "Zoë"
    assert mf.inspect(path).metadata == {"author": "Zoë"}


def test_types_below_a_byte_stay_packed(device, path):
    header = {"a": entry(0, 6, "F6_E2M3", [2, 4]), "b": entry(6, 9, "F4", [2, 3])}
    path.write_bytes(handmade(header, bytes(range(9))))
    loaded = mf.to_host(mf.load(path))
    assert (loaded["a"].tolist(), loaded["b"].tobytes()) == ([[0, 1, 2], [3, 4, 5]], b"\6\7\10")


def test_a_header_in_any_spelling(cpu, path):
    reordered = {"data_offsets": [0, 2], "more": [[]], "shape": [2], "dtype": "U8"}
    for header, separators in [
        ({"a]": entry(0, 2), "__metadata__": {"k": "v"}}, (",", ":")),
        ({"__metadata__": {"k": "v"}, "a]": reordered}, (",", ":")),
        ({"__metadata__": {"k": "v"}, "a]": entry(0, 2)}, (",\n", ": ")),
    ]:
        path.write_bytes(handmade(header, b"\1\2", separators=separators))
        assert mf.load(path, framework="numpy")["a]"].tolist() == [1, 2]
        assert mf.inspect(path).metadata == {"k": "v"}


@pytest.mark.parametrize("shape", ["[,4]", "[4,]", "[04]", "[2 2]", "[2,,2]", "[4.0]", "[[4]", '["4"]'])
def test_a_misspelt_shape_is_refused(path, shape):
    header = f'{{"a":{{"dtype":"U8","shape":{shape},"data_offsets":[0,4]}}}}'.encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(mf.FormatError):
        mf.inspect(path)


def test_inspect(path):
    mf.save(path, {"b": np.ones((2, 3), ">f4"), "a": np.ones(5, np.int64)}, metadata={"step": "7"})
    contents = mf.inspect(path)
    assert (contents.format, contents.names, contents.nbytes) == ("safetensors", ["b", "a"], 64)
    assert (contents.shapes, contents.dtypes) == ({"b": (2, 3), "a": (5,)}, {"b": "float32", "a": "int64"})
    assert safetensors.safe_open(path, "np").metadata() == contents.metadata == {"step": "7"}
    assert load_arrays(path)["b"].sum() == 6


@pytest.mark.parametrize("padding", [*range(8), 3 * MiB + 1])
def test_any_header_length_gives_aligned_tensors(device, path, padding):
    data = noise(3 + 8 * 700)
    path.write_bytes(
        handmade({"wide": entry(3, len(data), "I64", [700]), "odd": entry(0, 3)}, data.tobytes(), padding)
    )
    loaded = mf.load(path, framework="torch")
    assert [tensor.data_ptr() % 256 for tensor in loaded.values()] == [0, 0]
    assert_all_same(loaded, {"wide": data[3:].view(np.int64), "odd": data[:3]})


@pytest.mark.parametrize("cold", [True, False])
def test_a_large_mixed_file_and_a_subset(device, path, cold):
    sizes = [1, 30 * MiB + 3, 0, 5, 64 * KiB, 41 * MiB + 1, *range(1000, 90_000, 777)]
    arrays = {f"t{n}": noise(size, [np.uint8, np.int16][n % 4 == 3], n) for n, size in enumerate(sizes)}
    mf.save(path, {name: array if name == "t7" else mf.to_device(array) for name, array in arrays.items()})
    assert_all_same(load_arrays(path), arrays)
    for names in (list(arrays), ["t5", "t1", *list(arrays)[6::2]]):
        if cold:
            evict(path)
        loaded = mf.load(path, device, names=names)
        assert list(loaded) == names
        assert_all_same(loaded, {name: arrays[name] for name in names})


@pytest.mark.parametrize("framework", [None, "torch"])
def test_thousands_of_small_tensors(device, path, framework):
    arrays = {str(n): noise((n % 7, 900), [np.int32, np.int16][n % 3 == 0], n) for n in range(3500)}
    save_arrays(arrays, path)
    calls, collector = [], (gc.isenabled(), gc.get_threshold())
    assert_all_same(mf.load(path, framework=framework, progress=lambda done, _: calls.append(done)), arrays)
    assert calls == sorted(calls)
    assert len(set(calls)) > 4
    assert (gc.isenabled(), gc.get_threshold()) == collector
    with pytest.raises(mf.FormatError, match="ends before"):
        mf.load(path, framework=framework, progress=lambda *_: os.truncate(path, 9 * MiB))
    assert (gc.isenabled(), gc.get_threshold()) == collector


@pytest.mark.parametrize("change", [gc.disable, lambda: gc.set_threshold(1234)])
def test_a_change_to_the_collector_during_a_load_stands(cpu, path, change):
    save_arrays({str(n): np.ones(1) for n in range(2000)}, path)
    before, seen = gc.get_threshold(), []

    def progress(done, total):
        if 0 < done < total and not seen:
            seen.append(gc.isenabled())
            change()

    try:
        mf.load(path, progress=progress)
        assert seen == [True]
        expected = (False, before[0]) if change is gc.disable else (True, 1234)
        assert (gc.isenabled(), gc.get_threshold()[0]) == expected
    finally:
        gc.enable()
        gc.set_threshold(*before)


def test_names(cpu, path):
    save_arrays({"ab": np.ones(2), "a": np.ones(3)}, path)
    assert (list(mf.load(path, names="ab")), mf.load(path, names=[])) == (["ab"], {})
    with pytest.raises(KeyError, match=r"final.*named 'b', 'c'"):
        mf.load(path, names=iter("abc"))


@pytest.mark.parametrize("framework", [None, "torch"])
def test_dropping_most_tensors_frees_most_memory(device, path, framework):
    def used_bytes():
        return mf.get_resource().stats().used_bytes + torch.cuda.memory_allocated()

    save_arrays({str(n): noise(4 * KiB, seed=n) for n in range(500)}, path)
    before = used_bytes()
    kept = list(mf.load(path, framework=framework).values())[::100]
    assert used_bytes() - before == len(kept) * 4 * KiB


def test_cupy_and_jax(gpu, path):
    cupy = pytest.importorskip("cupy")
    arrays = {"a": noise((40, 50), np.int32), "b": noise(7, np.uint8)}
    save_arrays(arrays, path)
    for framework in ("cupy", "jax"):
        loaded = mf.load(path, framework=framework)
        assert type(loaded["a"]).__module__.startswith(framework)
        mf.save(path, loaded)
        assert_all_same(load_arrays(path), arrays)
    out = {"a": cupy.zeros((50, 40), np.int32).T, "b": cupy.zeros(7, np.uint8)}
    mf.save(path, mf.load(path, out=out))
    assert_all_same(load_arrays(path), arrays)


def test_progress_rises_to_the_total(device, path, capsys):
    mf.save(path, {"a": mf.zeros(9 * MiB + 1, np.uint8), "b": np.ones(3, np.uint8)})
    calls = []
    mf.load(path, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, 9 * MiB + 4), (9 * MiB + 4, 9 * MiB + 4))
    mf.load(path, progress=True)
    assert "9.0/9.0 MiB" in capsys.readouterr().err


def test_a_file_that_is_rewritten_during_the_load(device, path):
    mf.save(path, {"a": np.ones(9)})
    os.utime(path, (0, 0))
    with pytest.raises(mf.FormatError, match="was changed while"):
        mf.load(path, progress=lambda *_: mf.write(path, b"\1", offset=path.stat().st_size - 1))


def test_a_file_that_is_replaced_during_the_load_stays_whole(device, path):
    mf.save(path, {"a": np.ones(9)})
    loaded = mf.load(path, progress=lambda *_: mf.save(path, {"b": np.zeros(1)}))
    assert mf.to_host(loaded["a"]).sum() == 9


DAMAGED = {
    "'a' and 'b' overlap": handmade({"a": entry(0, 3), "b": entry(2, 4)}, bytes(4)),
    "pass the end": handmade({"a": entry(0, 2**70, shape=[4])}, bytes(4)),
    "before 'a' belong to no": handmade({"a": entry(1, 4)}, bytes(4)),
    "last 1 bytes": handmade({"a": entry(0, 3)}, bytes(4)),
    "no range": handmade({"a": entry(4, 0, shape=[4])}, bytes(4)),
    "take 16 bytes": handmade({"a": entry(0, 4, "F32", [4])}, bytes(4)),
    "too large": handmade({"a": entry(0, 0, shape=[2**32, 2**32])}),
    "negative": handmade({"a": entry(0, 4, shape=[-2, -2])}, bytes(4)),
    "whole bytes": handmade({"a": entry(0, 1, "F4", [3])}, bytes(1)),
    "F128 is unknown": handmade({"a": entry(0, 0, "F128")}),
    "needs a dtype": handmade({"a": {"shape": []}}),
    "metadata is not": handmade({"__metadata__": {"a": 1}}),
    "repeats the key 'a'": handmade({"a": entry(0, 1), "b": entry(0, 1, "I8")}, b"1").replace(b'"b"', b'"a"'),
    "repeats the key 'dtype'": handmade({"a": {"xtype": "I8", **entry(0, 0)}}).replace(b"xtype", b"dtype"),
    "no JSON object": handmade("[]"),
    "damaged header": handmade('{"a":' * 100_000),
    "the limit": (2**40).to_bytes(8, "little") + b"{}",
    "cut short": (100).to_bytes(8, "little") + b"{}",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
}


@pytest.mark.parametrize("cause", DAMAGED)
@pytest.mark.parametrize("call", [mf.load, mf.inspect])
def test_damage_is_named(cpu, path, cause, call):
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(mf.FormatError, match=rf"final\.SafeTensors.*{cause}"):
        call(path)


@settings(max_examples=600)
@given(
    position=st.integers(0, 145),
    byte=st.sampled_from(b'\x00\xff019-."[]{},e '),
    cut=st.sampled_from([0, 0, 0, 1]),
)
def test_a_changed_byte_is_judged_as_the_library_judges_it(cpu, path, position, byte, cut):
    header = {"__metadata__": {"é": ""}, "a": entry(0, 8, "I16", [2, 2]), "b": entry(8, 18)}
    content = bytearray(handmade(header, bytes(range(18)), 1))
    content[position] = byte
    path.write_bytes(content[: len(content) - cut])
    try:
        expected = {
            name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(path.read_bytes())
        }
    except safetensors.SafetensorError:
        with pytest.raises(mf.FormatError):
            mf.load(path)
    else:
        assert {name: array.tobytes() for name, array in mf.load(path, framework="numpy").items()} == expected
