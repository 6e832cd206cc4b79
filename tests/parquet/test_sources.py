import datetime
import os
import resource
import zipfile

import fsspec.implementations.local
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from parquet_support import read_like_pyarrow, written
from pyarrow import fs
from support import run_python

import memferry as mf
from memferry.files import requests
from memferry.files.locations import locate
from memferry.parquet import origins
from memferry.parquet.dataset import Dataset
from memferry.parquet.reader import read_selection


def column_of(source, name="a", **options):
    return mf.read_parquet(source, **options).to_arrow()[name].to_pylist()


@pytest.fixture
def folder(tmp_path):
    for index, name in enumerate(["b.parquet", "a é.PARQUET", "deep/er/c.parquet"]):
        written(tmp_path, {"a": [index]}, name)
    for litter in ("_SUCCESS", ".b.parquet.crc", "_temporary/0/d.parquet", "._b.parquet"):
        (tmp_path / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / litter).write_text("litter")
    return tmp_path


def test_a_folder_is_read_in_order_without_its_litter(cpu, folder, monkeypatch):
    read_like_pyarrow(folder)
    monkeypatch.chdir(folder)
    for spelling in (".", f"{folder}/", folder.as_uri(), os.fsencode(folder), f"../{folder.name}"):
        assert column_of(spelling) == [1, 0, 2]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("?.parquet", [0]),
        ("????/./er//*", [2]),
        ("*.parquet", [0]),
        ("**/*.parquet", [0, 2]),
        ("[ab]*", [1, 0]),
        ("d*", [2]),
        ("*/er/c.parquet", [2]),
    ],
)
def test_globs(cpu, folder, monkeypatch, pattern, expected):
    assert column_of(folder / pattern) == expected
    assert column_of(f"file://{folder}/{pattern}") == column_of(f"file:{folder}/{pattern}") == expected
    monkeypatch.chdir(folder)
    assert column_of(pattern) == expected


@pytest.mark.parametrize("filters", [None, [("key", ">", 1), ("a", ">", 0)]])
def test_names_that_are_not_utf8(cpu, tmp_path, filters):
    folder, name = tmp_path / os.fsdecode(b"donn\xe9es"), os.fsdecode(b"caf\xe9.parquet")
    for key in (1, 2):
        (folder / f"key={key}").mkdir(parents=True)
        written(tmp_path, {"a": [key]}).rename(folder / f"key={key}" / name)
    for source in (folder, tmp_path / "*/*/caf?.parquet", folder / "**" / name, sorted(folder.glob("*/*"))):
        assert column_of(source, "key", filters=filters) == ([2] if filters else [1, 2])
    (folder / "key=2").rename(folder / os.fsdecode(b"key=\xe9"))
    with pytest.raises(mf.FormatError, match="do not form Hive partitions"):
        mf.read_parquet(folder, filters=filters)


def test_a_name_that_looks_like_a_glob(cpu, tmp_path):
    assert column_of(written(tmp_path, {"a": [1]}, "run[1]/t.parquet")) == [1]
    assert column_of(tmp_path / "run*/*.parquet") == [1]


def test_a_uri_keeps_its_whole_path_and_its_options(cpu, folder, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert column_of(f"file://{written(folder, {'a': [7]}, '#1/é 1.parquet')}") == [7]
    uri = "s3://key:secret@bucket/day=1/part-?.parquet?region=x&endpoint_override=127.0.0.1:9&scheme=http"
    filesystem, path = locate(uri)
    assert (filesystem.region, path) == ("x", "bucket/day=1/part-?.parquet")


def test_a_glob_at_the_root_of_a_file_system(cpu, folder):
    with zipfile.ZipFile(folder / "archive", "w") as archive:
        archive.write(folder / "b.parquet", "k=1/t.parquet")
    assert column_of(
        "**/*.parquet", "k", filesystem=fsspec.filesystem("zip", fo=str(folder / "archive"))
    ) == [1]


def test_the_files_of_a_list_share_their_file_system(cpu, folder):
    first, second = Dataset([folder / "b.parquet"] * 2, filesystem=CountingFiles()).files
    assert first.filesystem is second.filesystem


def test_partitions_that_look_hidden_are_read_by_a_glob(cpu, tmp_path):
    written(tmp_path, {"a": [1]}, "_day=3/t")
    with pytest.raises(FileNotFoundError, match="only a glob"):
        mf.read_parquet(tmp_path)
    assert column_of(tmp_path / "_day=*", "_day") == [3]


def test_a_relative_path_outlasts_a_change_of_directory(cpu, folder, monkeypatch):
    monkeypatch.chdir(folder)
    dataset = Dataset("deep", filters=[("a", ">", 0)])
    monkeypatch.chdir("/")
    selection = dataset.select(dataset.row_groups)
    table = read_selection(dataset, selection, dataset.fields(None), cpu.default_stream)
    assert table.to_arrow().to_pydict() == {"a": [2]}


def test_a_list_keeps_its_order_and_its_repeats(cpu, folder):
    assert column_of([folder / "deep", folder / "b.parquet", str(folder / "b.parquet")]) == [2, 0, 0]


@pytest.mark.parametrize("name", ["absent.parquet", "*.absent", "_temporary/0/*/x", "empty"])
def test_a_source_with_no_file(cpu, folder, name):
    (folder / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=name[-5:].replace("*", r"\*")):
        mf.read_parquet(folder / name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": []}, "empty list"),
        ({"source": 3}, "a source is a path"),
        ({"columns": "price"}, r"write \['price'\]"),
        ({"columns": [0]}, "by its name"),
        ({"columns": ["Prise"]}, "no column 'Prise'; did you mean 'price'"),
        ({"filters": [("cost", ">", 1)]}, "does not fit the columns.*cost"),
        ({"filters": [("price", ">", "x")]}, "does not fit the columns"),
        ({"filters": [("price", "~", 1)]}, "filters must be"),
        ({"filters": [("price", "=", 2**70)]}, "filters must be"),
        ({"filters": {"price": 1}}, "filters must be"),
        ({"filters": pc.field("price")}, "gives int64, not true or false"),
        ({"filters": "price > 1"}, "filters must be"),
        ({"filesystem": 3}, "filesystem must be"),
    ],
)
def test_bad_arguments(cpu, tmp_path, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mf.read_parquet(**{"source": written(tmp_path, {"price": [1]}), **options})


@pytest.mark.parametrize("columns", [["c", "a"], []])
def test_columns_come_in_the_order_asked(kernels, tmp_path, columns):
    read_like_pyarrow(written(tmp_path, {"a": [1], "b": [{"x": 1, "y": 2}], "c": [3]}), columns=columns)


def test_two_columns_of_one_name(cpu, tmp_path):
    path = written(tmp_path, pa.table([[1], [2], [3]], ["a", "a", "b"]))
    assert column_of(path, "b", columns=["b"]) == [3]
    with pytest.raises(mf.FormatError, match="2 columns named 'a'"):
        mf.read_parquet(path)


@pytest.fixture
def hive(tmp_path):
    table = pa.table({"a": range(12), "year": [2024, 2025] * 6, "city": ["São Paulo", "a/b", None] * 4})
    pq.write_to_dataset(table, tmp_path / "run=1", ["year", "city"])
    return tmp_path / "run=1"


@pytest.mark.parametrize("filters", [None, [("year", "=", 2025), ("a", ">", 3)], [("city", "=", "nowhere")]])
def test_hive_partitions_become_columns(kernels, hive, filters):
    read_like_pyarrow(hive, filters=filters)
    read_like_pyarrow(sorted(map(str, hive.rglob("*.parquet"))), filters=filters)


def test_a_partition_that_is_ruled_out_is_not_opened(cpu, hive):
    for path in hive.glob("year=2025/*/*"):
        path.write_text("damaged")
    assert sorted(column_of(hive, filters=[("year", "=", 2024)])) == [0, 2, 4, 6, 8, 10]


def test_a_partition_column_that_the_files_hold_too(cpu, tmp_path):
    written(tmp_path, {"a": [5]}, "a=5/t.parquet")
    assert mf.read_parquet(tmp_path).to_arrow().equals(pa.table({"a": [5]}))


@pytest.mark.parametrize("value", ["007", "7", None])
def test_a_filter_believes_the_files_before_their_folders(cpu, tmp_path, value):
    """As Polars writes them: with the keys in the files too."""
    for code in ("007", "7", None):
        for part in ("x", "y"):
            folder = f"code={code or '__HIVE_DEFAULT_PARTITION__'}/part={part}"
            written(tmp_path, {"code": pa.array([code], pa.string())}, f"{folder}/t")
    (tmp_path / "code=7/part=x/t").write_text("damaged, and ruled out")
    is_wanted = pc.field("code").is_null() if value is None else pc.field("code") == value
    table = mf.read_parquet(tmp_path, filters=is_wanted & (pc.field("part") == "y"))
    assert table.to_arrow().to_pydict() == {"code": [value], "part": ["y"]}


def test_schemas_are_joined(kernels, tmp_path):
    written(tmp_path, {"a": pa.array([1], pa.int32()), "b": [1.5], "c": [1]}, "1")
    written(tmp_path, {"d": ["x"], "b": [2.5], "a": [2**40]}, "2")
    table = mf.read_parquet(tmp_path)
    assert table.to_arrow().to_pydict() == {
        "a": [1, 2**40],
        "b": [1.5, 2.5],
        "c": [1, None],
        "d": [None, "x"],
    }
    assert table.decoded_by["b"] == "gpu"


@pytest.mark.parametrize("hinted", [pa.dictionary(pa.int8(), pa.string()), pa.string_view()], ids=str)
@pytest.mark.parametrize("order", [1, -1])
def test_strings_that_one_writer_gave_another_type(cpu, tmp_path, hinted, order):
    category = pa.array(["z"]).dictionary_encode()
    paths = [
        written(
            tmp_path,
            {"a": pa.array([word], kind), "b": pa.array([[word]], pa.list_(kind)), "c": category},
            word,
        )
        for word, kind in [("x", pa.string()), ("y", hinted)]
    ][::order]
    table = mf.read_parquet(paths).to_arrow()
    assert table.to_pydict() == {"a": ["x", "y"][::order], "b": [["x"], ["y"]][::order], "c": ["z", "z"]}
    assert table["c"].type == category.type
    assert column_of(paths, filters=[("a", "=", "y")]) == ["y"]


def test_a_column_that_is_required_in_one_file_only(kernels, tmp_path):
    written(tmp_path, pa.table({"a": [1, 2]}, pa.schema([pa.field("a", pa.int64(), False)])), "1")
    written(tmp_path, {"a": [None, 3]}, "2")
    assert column_of(tmp_path) == [1, 2, None, 3]


def test_schemas_that_cannot_be_joined_name_both_files(cpu, tmp_path):
    for name, columns in {"one": {"b": [1]}, "two": {"a": [1]}, "zed": {"a": ["x"]}}.items():
        written(tmp_path, columns, name)
    with pytest.raises(mf.FormatError, match=r"two and .*zed cannot be joined"):
        mf.read_parquet(tmp_path)


@pytest.mark.parametrize(
    "filters",
    [
        [("a", ">=", 25), ("x", "!=", 1.0)],
        [[("a", "<", 3)], [("text", "in", ["3", "17"])]],
        [("x", "not in", [1.0])],
        [("day", "=", datetime.date(1970, 1, 5))],
        [("a", ">", 99)],
        [("a", ">", 9.5)],
        pc.field("x").is_null() | (pc.field("a") * 2 == 8),
    ],
    ids=str,
)
def test_filters_mean_what_they_do_in_pyarrow(kernels, tmp_path, filters):
    columns = {
        "a": range(30),
        "x": [1.0, None, np.nan] * 10,
        "text": list(map(str, range(30))),
        "day": pa.array(range(30), pa.date32()),
    }
    path = written(tmp_path, columns, row_group_size=10)
    read_like_pyarrow(path, filters=filters)
    read_like_pyarrow(path, filters=filters, columns=["day"])


@pytest.mark.parametrize(
    "filters",
    [
        [("a", ">", 4)],
        [("x", "!=", 1.0)],
        pc.field(1) != 1.0,
        pc.field("inner", "x") != 1.0,
        (pc.field("a") > 2) & (pc.scalar(20) / pc.field("a") > 2),  # statistics spare it a division by zero
    ],
    ids=str,
)
def test_filters_over_tiny_files_mean_the_same(cpu, tmp_path, filters):
    for index in range(4):
        x = [1.0, np.nan, 1.0 + index % 2]
        columns = {"a": range(3 * index, 3 * index + 3), "x": x, "inner": [{"x": each} for each in x]}
        written(tmp_path, columns, f"{index}.parquet")
    assert column_of(tmp_path, filters=filters) == pq.read_table(tmp_path, filters=filters)["a"].to_pylist()


def test_a_filter_over_row_groups_of_mixed_sizes(cpu, tmp_path):
    for index, rows in enumerate([3, 5, 90_000, 7, *[9000] * 9, 2]):
        numbers = np.arange(rows) * 7 + index
        written(
            tmp_path, {"a": numbers % 5, "b": numbers, "text": numbers.astype(str)}, f"{index:02}.parquet"
        )
    for columns in (None, ["b"]):
        read_like_pyarrow(tmp_path, columns=columns, filters=[("a", "<", 3)])


def test_statistics_skip_row_groups(cpu, tmp_path):
    dataset = Dataset(written(tmp_path, {"a": range(30)}, row_group_size=10), filters=[("a", ">", 16)])
    assert [group.index for group in dataset.row_groups] == [1, 2]
    assert [mask.sum() for mask in dataset.select(dataset.row_groups).masks] == [3, 10]


class CountingFiles(fsspec.implementations.local.LocalFileSystem):
    cachable, bytes_read, is_down = False, 0, False

    def _open(self, *arguments, **options):
        file = super()._open(*arguments, **options)
        read = file.read

        def counted(nbytes=-1):
            if self.is_down:
                raise ConnectionError("the server is gone")
            self.bytes_read += len(data := read(nbytes))
            return data

        file.read = counted
        return file


@pytest.mark.parametrize("decoder", ["cpu", "kernels"])
def test_only_the_wanted_chunks_of_a_remote_file_are_fetched(request, tmp_path, monkeypatch, decoder):
    request.getfixturevalue(decoder)
    for module in (origins, requests):
        monkeypatch.setattr(module, "REQUEST_BYTES", 300)
    bulk = [np.random.default_rng(0).bytes(5000)] * 200
    options = {
        "row_group_size": 100,
        "use_dictionary": False,
        "compression": "none",
        "write_statistics": False,
    }
    path, files = (
        written(tmp_path, {"a": range(200), "bulk": bulk, "c": range(200)}, **options),
        CountingFiles(),
    )
    table = mf.read_parquet(path, ["a", "c"], filesystem=files)
    assert table.to_arrow().equals(pq.read_table(path, columns=["a", "c"]))
    assert table.decoded_by["a"] == ("gpu" if decoder == "kernels" else "host")
    assert 0 < files.bytes_read < path.stat().st_size / 4
    files.is_down = True
    with pytest.raises(ConnectionError):
        mf.read_parquet(path, filesystem=files)


def test_file_systems_of_pyarrow_and_fsspec(kernels, folder):
    assert column_of("deep/*/*", filesystem=fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())) == [2]
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{folder}/k=7/t", (folder / "b.parquet").read_bytes())
    assert column_of(f"memory://{folder}", "k", filesystem=memory, filters=[("a", "=", 0)]) == [7]
    assert column_of([folder / "b.parquet", f"fsspec+memory://{folder}/*/t"]) == [0, 0]


def test_more_files_than_may_be_open(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(origins, "MOST_OPEN_FILES", 3)
    for index in range(40):
        written(tmp_path, {"a": [index]}, f"{index:02}", compression="none")
    mf.read_parquet(tmp_path / "00")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        assert column_of(tmp_path) == list(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_thread_that_outlives_the_main_one_can_read(tmp_path):
    path = written(tmp_path, {"a": ["x"] * 4}, row_group_size=1)
    printed = run_python(f"""
        import threading
        from memferry import read_parquet
        def read():
            threading.main_thread().join()
            print(read_parquet({str(path)!r}, device="cpu").num_rows)
        threading.Thread(target=read).start()
    """)
    assert printed == "4"
