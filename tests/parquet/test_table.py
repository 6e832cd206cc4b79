import ctypes
import datetime
import decimal
import gc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from parquet_support import read_like_pyarrow, written
from support import run_python

import memferry as mf
from memferry.parquet import results

KINDS = {
    "string": pa.array(["a", None, "", "naïve"]),
    "large_binary": pa.array([b"a", None, b"", b"\0"], pa.large_binary()),
    "string_view": pa.array(["a", None, "", "longer than twelve bytes"], pa.string_view()),
    "fixed_binary": pa.array([b"abc", None, b"def", b"ghi"], pa.binary(3)),
    "decimal": pa.array([decimal.Decimal("1.25"), None, decimal.Decimal("-9"), decimal.Decimal(0)]),
    "bool": pa.array([True, None, False, True]),
    "time": pa.array([datetime.time(1), None, datetime.time(2), datetime.time(3)]),
    "null": pa.nulls(4),
    "struct": pa.array([{"x": 1, "y": ["a"]}, None, {"x": None, "y": None}, {"x": 2, "y": []}]),
    "map": pa.array([{"k": 1}, None, {}, {"a": None, "b": 2}], pa.map_(pa.string(), pa.int8())),
    "lists_of_lists": pa.array([[[1], None], None, [], [[], [2, None]]]),
    "list_view": pa.array([["a"], None, [], ["b", None]], pa.list_view(pa.string())),
    "fixed_list": pa.array([["a", "b"], ["c", None], ["d", ""], ["e", "f"]], pa.list_(pa.string(), 2)),
    "dictionary": pa.array(["a", None, "b", "a"]).dictionary_encode(),
    "uuid": pa.array([bytes(16), None, b"x" * 16, b"y" * 16], pa.uuid()),
    "json": pa.array(["{}", None, "1", "[]"], pa.json_()),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24.0).reshape(4, 2, 3)),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_column_comes_back(device, tmp_path, name):
    path = written(tmp_path, {"key": range(12), name: pa.concat_arrays([KINDS[name]] * 3)}, row_group_size=5)
    whole = read_like_pyarrow(path).to_arrow()
    assert mf.read_parquet(path, filters=[("key", ">", 2)]).to_arrow().to_pydict() == whole[3:].to_pydict()
    assert mf.read_parquet(path, filters=[("key", "<", 0)]).to_arrow().equals(whole[:0])


@pytest.mark.parametrize("name", ["string", "struct", "lists_of_lists", "fixed_list", "dictionary", "json"])
def test_offsets_are_widened_where_one_piece_needs_it(cpu, tmp_path, monkeypatch, name):
    monkeypatch.setattr(results, "LARGEST_OFFSET", 0)
    assert "large_" in str(read_like_pyarrow(written(tmp_path, {name: KINDS[name]}))[name].type)


NULL_THIRD, OFFSETS = pa.array([False, False, True, False]), pa.array([0, 1, 3, 3, 4], pa.int32())
NESTS = {
    "struct": lambda inner: pa.StructArray.from_arrays([inner], ["x"], mask=NULL_THIRD),
    "list": lambda inner: pa.ListArray.from_arrays(OFFSETS, inner, mask=NULL_THIRD),
    "fixed_list": lambda inner: pa.FixedSizeListArray.from_arrays(pa.concat_arrays([inner] * 2), 2),
    "map": lambda inner: pa.MapArray.from_arrays(OFFSETS, list("abcd"), inner, mask=NULL_THIRD),
}


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize("name", ["list_view", "string_view", "uuid", "null"])
def test_kinds_within_kinds(cpu, tmp_path, name, nest):
    path = written(tmp_path, {"a": NESTS[nest](KINDS[name])})
    read_like_pyarrow([path, path])


@pytest.mark.parametrize("is_nested", [False, True])
def test_dictionaries_that_outgrow_their_indices(cpu, tmp_path, is_nested):
    for part in "abc":
        words = pa.array([f"{part}{index}" for index in range(100)])
        column = pa.DictionaryArray.from_arrays(pa.array([None, *range(100)], pa.int8()), words)
        written(tmp_path, {"a": pa.StructArray.from_arrays([column], ["x"]) if is_nested else column}, part)
    table, expected = mf.read_parquet(tmp_path), pq.read_table(tmp_path)
    assert "indices=int32" in str(table["a"].type)
    table.to_arrow().validate(full=True)
    assert (table.to_arrow().schema, table.to_arrow().to_pydict()) == (expected.schema, expected.to_pydict())


@pytest.fixture
def path(device, tmp_path):
    columns = {
        "plain": pa.array([1, 2, 3], pa.int16()),
        "gaps": [1.5, None, 3.5],
        "flag": [True, False, True],
        "items": [[1, 2], None, [3]],
        "text": ["ab", "", "c"],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "when": pa.array([1, 2, 3], pa.timestamp("us")),
    }
    return written(tmp_path, columns)


def test_the_layout_is_arrows(path):
    table = mf.read_parquet(path)
    assert table["plain"].validity is table["plain"].offsets is None
    assert mf.to_host(table["plain"].values).dtype == np.int16
    assert mf.to_host(table["gaps"].validity)[0] & 7 == mf.to_host(table["flag"].values)[0] & 7 == 0b101
    assert mf.to_host(table["items"].offsets).tolist() == [0, 2, 2, 3]
    assert mf.to_host(table["items"].values).tolist() == [1, 2, 3]
    assert mf.to_host(table["text"].values).tobytes() == b"abc"
    assert table["text"].to_arrow().to_pylist() == ["ab", "", "c"]
    with pytest.raises(KeyError, match="no column 'absent'"):
        table["absent"]


def test_dlpack_takes_plain_columns(path):
    table = mf.read_parquet(path)
    assert torch.from_dlpack(table["plain"]).data_ptr() == table["plain"].values.ptr
    assert torch.from_dlpack(table["flag"]).tolist() == [True, False, True]
    assert torch.from_dlpack(table["pair"]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert torch.from_dlpack(table["when"]).tolist() == [1, 2, 3]


def test_booleans_reach_dlpack_as_a_copy_that_is_no_target(path):
    with pytest.raises(ValueError, match="read-only"):
        mf.copy(mf.read_parquet(path)["flag"], np.zeros(3, bool))


@pytest.mark.parametrize(
    ("name", "cause"), [("gaps", "1 nulls"), ("items", "no place"), ("text", "no place")]
)
def test_dlpack_refuses_the_others(path, name, cause):
    table = mf.read_parquet(path)
    with pytest.raises(BufferError, match=cause):
        torch.from_dlpack(table[name])


def test_a_column_keeps_only_its_own_memory(device, tmp_path):
    column = mf.read_parquet(written(tmp_path, {"a": range(999), "b": range(999)}))["b"]
    assert mf.get_resource().stats().used_bytes == column.values.nbytes


def test_pyarrow_takes_the_device_interface_with_no_copy(cpu, tmp_path):
    table = mf.read_parquet(written(tmp_path, {name: KINDS[name] for name in KINDS if "view" not in name}))
    expected, batch, array = table.to_arrow(), pa.record_batch(table), pa.array(table["string"])
    assert array.buffers()[2].address == table["string"].values.ptr
    table.__arrow_c_device_array__()  # never consumed
    del table
    gc.collect()
    assert pa.table(batch).equals(expected)


def test_the_device_interface_names_the_device(path, device):
    table = mf.read_parquet(path)
    _, capsule = table["items"].__arrow_c_device_array__()
    get = ctypes.pythonapi["PyCapsule_GetPointer"]
    get.restype, get.argtypes = ctypes.POINTER(ctypes.c_int64), (ctypes.py_object, ctypes.c_char_p)
    words = get(capsule, b"arrow_device_array")
    assert words[:5] == [3, 1, 0, 2, 1]
    assert ctypes.cast(words[5], get.restype)[1] == table["items"].offsets.ptr
    assert words[10:13] == ([-1, 1, 0] if device.kind == "cpu" else [device.index, 2, 0])


def test_the_device_interface_refuses_a_schema_of_other_fields(cpu, tmp_path):
    table = mf.read_parquet(written(tmp_path, {"a": [1], "b": ["c"]}))
    wider = pa.schema({"a": pa.int64(), "b": pa.large_string()})
    assert pa.record_batch(table, schema=wider).to_pylist() == [{"a": 1, "b": "c"}]
    with pytest.raises(ValueError, match="has 1 fields, and the data 2"):
        table.__arrow_c_device_array__(wider.remove(1).__arrow_c_schema__())


def test_missing_extras_are_named(tmp_path):
    printed = run_python(f"""
        import os, sys, memferry as mf
        sys.modules["pyarrow"] = None
        try:
            mf.read_parquet
        except ImportError as error:
            print(error)
        del sys.modules["pyarrow"]
        sys.modules["triton"], os.environ["TRITON_INTERPRET"] = None, str(int(mf.device().kind == "cpu"))
        print(mf.read_parquet({str(written(tmp_path, {"a": [1]}))!r}).host_reasons, "torch" in sys.modules)
    """)
    assert "[parquet] extra" in printed
    assert printed.endswith('[parquet-gpu] extra"} False')


def test_a_row_group_that_pyarrow_cannot_read_in_one_piece(cpu, tmp_path, monkeypatch):
    class Overflowing(pq.ParquetReader):
        def read_row_group(self, *arguments, **options):
            raise pa.ArrowNotImplementedError(
                "Nested data conversions not implemented for chunked array outputs"
            )

    monkeypatch.setattr(pq, "ParquetReader", Overflowing)
    read_like_pyarrow(written(tmp_path, {"a": [[str(index)] for index in range(999)]}))
