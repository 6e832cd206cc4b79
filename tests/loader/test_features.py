"""Each test runs the compiled loops, and the Triton kernels on the GPU or in the interpreter."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from loader_support import flat, on_host
from support import run_python

import memferry as mf
from memferry.loader.mixing import mix

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


@pytest.fixture(params=["cpu", "kernels"])
def load(request, tmp_path):
    """All the batches of a table, on the host."""
    device = request.getfixturevalue(request.param)

    def batches(table, batch_size=1000, row_group_size=None, **options):
        # pyarrow decodes gzip, which spares the interpreter all kernels but the loader's.
        codec = "gzip" if device.kind == "cpu" else "snappy"
        pq.write_table(pa.table(table), tmp_path / "t.parquet", row_group_size, compression=codec)
        loader = mf.Loader(tmp_path / "t.parquet", batch_size, framework=None, **options)
        return [on_host(batch) for batch in loader]

    return batches


def rows_of(ragged):
    values, offsets = ragged
    return [row.tolist() for row in np.split(values, offsets[1:])]


def test_every_type_of_number_keeps_its_bits(load):
    noise = np.random.default_rng(0).integers(0, 256, 8 * 70, np.uint8)
    table = {name: noise.view(name)[:70] for name in INTEGERS + FLOATS} | {"bool": noise[:70] > 99}
    (batch,) = load(table)
    assert list(batch) == list(table)
    for name, values in table.items():
        assert (batch[name].dtype, batch[name].tobytes()) == (values.dtype, values.tobytes())


def test_times_decimals_and_dictionaries_become_numbers(load):
    (batch,) = load(
        {
            "day": pa.array([1, 20_000], pa.date32()),
            "at": pa.array([-5, 10**15], pa.timestamp("us")),
            "price": pa.array([Decimal("1.25"), None]),
            "nothing": pa.nulls(2),
            "code": pa.array([7, 9], pa.int16()).dictionary_encode(),
        }
    )
    assert (batch["day"].tolist(), batch["at"].tolist()) == ([1, 20_000], [-5, 10**15])
    np.testing.assert_array_equal(batch["price"], [1.25, np.nan])
    assert np.isnan(batch["nothing"]).all()
    assert batch["code"].tolist() == [7, 9]


def test_columns_are_stacked_in_the_order_given(load):
    table = {"a": np.int8([-1, 2]), "b": np.float32([0.5, 3]), "c": [True, False]}
    (batch,) = load(table, columns={"x": ["c", "a", "b", "a"], "one": ["a"], "renamed": "a"})
    assert (batch["x"].dtype, batch["x"].tolist()) == ("float32", [[1, -1, 0.5, -1], [0, 2, 3, 2]])
    assert (batch["one"].shape, batch["renamed"].shape) == ((2, 1), (2,))


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.bfloat16])
@pytest.mark.filterwarnings("ignore:.*encountered in cast")
def test_conversion_to_floats_rounds_as_numpy_does(load, dtype):
    random = np.random.default_rng(1)
    reals = random.standard_normal(60) * 10.0 ** random.integers(-9, 7, 60)
    reals[:9] = [0, -0.0, np.inf, -np.inf, np.nan, 65519.9, 65520, 2**-25, 1 + 2**-11]
    noise = random.integers(0, 256, 8 * 60, np.uint8)
    table = {name: reals.astype(name) for name in FLOATS} | {name: noise.view(name)[:60] for name in INTEGERS}
    (batch,) = load(table, columns={"x": mf.Feature(list(table), dtype=dtype)})
    expected = np.stack([values.astype(dtype) for values in table.values()], axis=1)
    assert batch["x"].dtype == dtype
    np.testing.assert_array_equal(batch["x"].astype(float), expected.astype(float))


def test_conversion_to_integers_is_exact(load):
    table = {"a": [-128.0, 127.0], "b": np.uint64([0, 127]), "c": [-128, 5], "d": [1, 0]}
    (batch,) = load(
        table,
        columns={"x": mf.Feature(["a", "b", "c"], dtype=torch.int8), "flag": mf.Feature("d", dtype=bool)},
    )
    assert (batch["x"].tolist(), batch["flag"].tolist()) == ([[-128, 0, -128], [127, 127, 5]], [True, False])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**31, "int32"),
        (-1, "uint64"),
        (np.uint64(2**63), "int64"),
        (0.5, "int64"),
        (np.nan, "int32"),
        (2.0**63, "int64"),
        (2, "bool"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(load, value, dtype):
    table = {"fine": np.uint8([1, 1]), "bad": np.array([1, value], np.asarray(value).dtype)}
    with pytest.raises(ValueError, match=f"'bad' has a value that {dtype} cannot hold"):
        load(table, columns={"x": mf.Feature(["fine", "bad"], dtype=dtype)})


NULLS = {"real": [1.5, None], "whole": [None, 2], "flag": [True, None], "small": np.uint8([1, 2])}


def test_null_floats_become_nan(load):
    np.testing.assert_array_equal(load(NULLS, columns=["real"])[0]["real"], [1.5, np.nan])


@pytest.mark.parametrize(
    ("columns", "named"),
    [(["whole"], "whole"), ({"x": ["real", "flag"]}, "flag"), ({"x": mf.Feature("real", dtype=int)}, "real")],
)
def test_other_nulls_need_a_fill(load, columns, named):
    with pytest.raises(ValueError, match=f"'{named}' has nulls.*fill="):
        load(NULLS, columns=columns)


def test_the_narrowest_fill_wins(load):
    columns = {"x": ["real", "whole"], "flag": "flag", "own": mf.Feature("whole", fill=7)}
    (batch,) = load(NULLS, columns=columns, fill={"x": -1, "whole": 3, "flag": False})
    assert [array.tolist() for array in batch.values()] == [[[1.5, 3], [-1, 2]], [True, False], [7, 2]]


def test_one_fill_need_suit_only_the_columns_with_nulls(load):
    (batch,) = load(NULLS, columns=["real", "whole", "small"], fill=-1)
    assert [array.tolist() for array in batch.values()] == [[1.5, -1], [-1, 2], [1, 2]]
    with pytest.raises(ValueError, match="'flag' has nulls: fill=-1 does not suit"):
        load(NULLS, fill=-1)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", [pa.list_(pa.int64()), pa.large_list(pa.int16())])
def test_lists_stay_with_their_rows_across_windows(load, kind, shuffle):
    lists = [list(range(row, row + (70 if row == 9 else row % 5))) for row in range(150)]
    columns = {"id": "id", "bag": "list", "real": mf.Feature("list", dtype="float32")}
    columns["padded"] = mf.Feature("list", pad_to=3, fill=-1)
    table = {"id": np.arange(150), "list": pa.array(lists, kind)}
    batches = load(table, 7, row_group_size=3, columns=columns, shuffle=shuffle)
    assert sorted(flat(batch["id"] for batch in batches)) == list(range(150))
    for batch in batches:
        expected = [lists[row] for row in batch["id"]]
        assert rows_of(batch["bag"]) == rows_of(batch["real"]) == expected
        assert (batch["bag"][1].dtype, batch["bag"][1][0]) == ("int64", 0)
        assert batch["padded"].tolist() == [[*row, -1, -1, -1][:3] for row in expected]


def test_a_batch_of_lists_may_be_longer_than_a_kernels_block(load):
    lists = [[row] * (row % 3) for row in range(700)]
    assert rows_of(load({"list": lists})[0]["list"]) == lists


def test_lists_may_all_be_empty(load):
    (batch,) = load(
        {"a": pa.array([[], []], pa.list_(pa.int8()))}, columns={"a": "a", "b": mf.Feature("a", pad_to=2)}
    )
    assert (rows_of(batch["a"]), batch["b"].tolist()) == ([[], []], [[0, 0], [0, 0]])


def test_null_lists_and_elements(load):
    table = {"ids": [[1, None], None, [3]], "flags": [[True], [], [False, True]]}
    (batch,) = load(table, fill=0)
    assert (rows_of(batch["ids"]), rows_of(batch["flags"])) == ([[1, 0], [], [3]], table["flags"])
    for lists in ([[1], None], [[None], [1]]):
        with pytest.raises(ValueError, match="'ids' has nulls"):
            load({"ids": lists})


def test_a_fixed_size_list_is_a_matrix(load):
    vectors = np.arange(40 * 33, dtype=np.float32).reshape(40, 33)
    table = {"id": np.arange(40), "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)}
    table["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 33)
    for batch in load(table, 16, shuffle=True):
        assert batch["vector"].tolist() == batch["tensor"].tolist() == vectors[batch["id"]].tolist()
    (batch,) = load({"v": pa.array([[1, None], [3, 4]], pa.list_(pa.float32(), 2))})
    np.testing.assert_array_equal(batch["v"], [[1, np.nan], [3, 4]])


WORDS = ["b", "é", None, "a", "", "b"]


@pytest.mark.parametrize(
    "column", [pa.array(WORDS), pa.array(WORDS, pa.large_binary()), pa.array(WORDS).dictionary_encode()]
)
def test_strings_become_ids(load, column):
    columns = {
        "listed": mf.Feature("w", vocabulary=["a", "b", "é", ""], fill="a"),
        "mapped": mf.Feature("w", vocabulary={"b": 10}, fill=-1, dtype="int16"),
        "hashed": mf.Feature("w", hash_buckets=1000, fill=1000),
        "both": mf.Feature("w", vocabulary=["b", "a"], hash_buckets=1000, fill=""),
    }
    (batch,) = load({"w": column}, row_group_size=4, columns=columns)
    assert batch["listed"].tolist() == [1, 2, 0, 0, 3, 1]
    assert (batch["mapped"].dtype, batch["mapped"].tolist()) == ("int16", [10, -1, -1, -1, -1, 10])
    # Trained embeddings depend on these.
    assert batch["hashed"].tolist() == [980, 722, 1000, 583, 8, 980]
    assert batch["both"].tolist() == [0, 724, 10, 1, 10, 0]


def test_an_unknown_word_is_named(load):
    with pytest.raises(ValueError, match="'w' has 'z', which is not in its vocabulary"):
        load({"w": ["a", "z"]}, columns={"w": mf.Feature("w", vocabulary=["a"])})


def test_lists_of_strings_become_lists_of_ids(load):
    table = {"id": [0, 1, 2, 3], "tags": [["x", "y"], [], ["y"], ["y", "x", "x"]]}
    columns = {"tags": mf.Feature("tags", vocabulary=np.array(["x", "y"]))}
    (batch,) = load(table, row_group_size=3, columns=columns, filters=[("id", ">", 0)])
    assert rows_of(batch["tags"]) == [[], [1], [1, 0, 0]]


def test_integers_become_ids_whatever_their_width(load):
    table = {"wide": [-7, 2**40, None], "narrow": np.int8([-7, 3, 3])}
    columns = {
        "hashed": mf.Feature(["wide", "narrow"], hash_buckets=97, fill=97, dtype="int32"),
        "both": mf.Feature("narrow", vocabulary=[3], hash_buckets=97),
    }
    (batch,) = load(table, columns=columns)
    minus_seven, large, three = (mix(value % 2**64) % 97 for value in (-7, 2**40, 3))
    assert batch["hashed"].tolist() == [[minus_seven, minus_seven], [large, three], [97, three]]
    assert batch["both"].tolist() == [1 + minus_seven, 0, 0]


def test_the_shuffled_order_never_changes(load):
    """Saved states depend on it."""
    options = {"shuffle": True, "seed": 42, "rank": 1, "world_size": 2}
    batches = load({"id": np.arange(1501)}, 8, row_group_size=40, **options)
    assert [batches[0]["id"].tolist(), batches[-1]["id"].tolist()] == [
        [81, 115, 733, 745, 753, 295, 1450, 896],
        [169, 1310, 1102, 1117, 41, 181],
    ]


def test_the_kernels_compile_for_the_h100():
    code = """
        from memferry.loader.placing import KERNELS
        print(sum(len(kernel.compile(90).cubin) > 0 for kernel in KERNELS.values()))
    """
    assert run_python(code, TRITON_INTERPRET="0") == "5"


def test_whole_decimals_are_not_rounded(load):
    large = 2**53 + 1
    table = {"id": pa.array([Decimal(large)], pa.decimal128(38, 0)), "sum": [Decimal(f"{large}.00")]}
    columns = {
        "id": "id",
        "sum": mf.Feature("sum", dtype="int64"),
        "hashed": mf.Feature("id", hash_buckets=97),
    }
    (batch,) = load(table, columns=columns)
    assert [array.tolist() for array in batch.values()] == [[large], [large], [mix(large) % 97]]
    for value in (f"{large}.01", 2**63):
        with pytest.raises(ValueError, match="'sum' has a value that int64 cannot hold"):
            load({"sum": [Decimal(value)]}, columns={"x": columns["sum"]})


def test_a_column_of_nulls_takes_the_type_of_those_beside_it(load):
    columns = {
        "numbers": ["nothing", "id"],
        "words": mf.Feature(["nothing", "word"], vocabulary=["a", "b"]),
        "hashed": mf.Feature(["nothing", "id"], hash_buckets=1),
    }
    (batch,) = load({"nothing": pa.nulls(1), "id": [2**53 + 1], "word": ["b"]}, columns=columns, fill=7)
    assert [array.tolist() for array in batch.values()] == [[[7, 2**53 + 1]], [[7, 1]], [[7, 0]]]


def test_a_vocabulary_tells_large_unsigned_words_from_negative_ones(load):
    table = {"unsigned": np.uint64([2**64 - 1, 2**64 - 2, 1]), "signed": [-1, -2, 1]}
    (batch,) = load(table, columns={"x": mf.Feature(list(table), vocabulary=[-1, 2**64 - 2, 1], fill=9)})
    assert batch["x"].tolist() == [[9, 0], [1, 9], [2, 2]]


@pytest.mark.parametrize("size", [-1, 1])
def test_the_words_of_rows_that_are_left_out_need_no_ids(load, size):
    table = {"id": [0, 1, 2], "tags": pa.array([["x"], ["?"], ["y"]], pa.list_(pa.string_view(), size))}
    columns = {"tags": mf.Feature("tags", vocabulary=["x", "y"], pad_to=1)}
    assert load(table, columns=columns, filters=[("id", "!=", 1)])[0]["tags"].tolist() == [[0], [1]]


def test_a_fill_may_be_a_decimal(load):
    (batch,) = load({"price": [Decimal("1.5"), None], "count": [None, Decimal(3)]}, fill=Decimal(2))
    assert [array.tolist() for array in batch.values()] == [[1.5, 2], [2, 3]]
