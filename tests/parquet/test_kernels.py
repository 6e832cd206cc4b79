import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from parquet_support import (
    FLOATS,
    INTEGERS,
    NULLS,
    NUMBERS,
    TIMES,
    lists,
    numbers,
    read_like_pyarrow,
    written,
)
from support import MiB, run_python

import memferry as mf
import memferry.testing
from memferry.parquet import obstacles, pipeline, results

ON_GPU = mf.devices()[0].kind == "cuda"
MOST_ROWS = 60_000 if ON_GPU else 700


@st.composite
def tables(draw, kinds=NUMBERS):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows = int(random.choice([1, 33, random.integers(2, MOST_ROWS), random.integers(2, MOST_ROWS)]))
    columns = {}
    for name in "ab":
        make = draw(st.sampled_from([numbers, numbers, lists]))
        distinct = draw(st.sampled_from([None, 1, 3, 300]))
        columns[name] = make(
            random, draw(st.sampled_from(kinds)), rows, draw(st.sampled_from(NULLS)), distinct
        )
    fields = [
        pa.field(name, column.type, bool(column.null_count) or draw(st.booleans()))
        for name, column in columns.items()
    ]
    return pa.table(columns, pa.schema(fields))


def encodings_of(kind):
    if kind == pa.bool_():
        return ["PLAIN", "RLE"]
    return ["PLAIN", "BYTE_STREAM_SPLIT", *([] if kind in FLOATS else ["DELTA_BINARY_PACKED"])]


@settings(phases=[Phase.generate], max_examples=400 if ON_GPU else 45)
@given(table=tables(), data=st.data())
def test_what_pyarrow_writes(kernels, tmp_path, table, data):
    options = {
        "compression": data.draw(st.sampled_from(["none", "snappy", "zstd"])),
        "data_page_version": data.draw(st.sampled_from(["1.0", "2.0"])),
        "data_page_size": data.draw(st.sampled_from([MOST_ROWS, MiB])),
        "write_batch_size": MOST_ROWS // 3,
        "dictionary_pagesize_limit": data.draw(st.sampled_from([MOST_ROWS // 2, MiB])),
        "row_group_size": data.draw(st.sampled_from([len(table), len(table) // 2 + 1])),
        "write_page_checksum": data.draw(st.booleans()),
        "use_dictionary": data.draw(st.booleans()),
    }
    if not options["use_dictionary"]:
        options["column_encoding"] = {
            f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name: data.draw(
                st.sampled_from(encodings_of(getattr(field.type, "value_type", field.type)))
            )
            for field in table.schema
        }
    read_like_pyarrow(written(tmp_path, table, **options), "gpu", trusted=data.draw(st.booleans()))


@settings(phases=[Phase.generate], max_examples=60 if ON_GPU else 12)
@given(table=tables([*INTEGERS, *FLOATS[1:], *TIMES[:2], pa.bool_()]), data=st.data())
@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_what_other_writers_write(kernels, tmp_path, writer, table, data):
    library, path = pytest.importorskip(writer), tmp_path / "t.parquet"
    codec = data.draw(st.sampled_from(["uncompressed", "snappy", "zstd"]))
    if writer == "polars":
        page_bytes = data.draw(st.sampled_from([MOST_ROWS * 2, None]))
        library.from_arrow(table).write_parquet(path, compression=codec, data_page_size=page_bytes)
    else:
        version = data.draw(st.sampled_from(["V1", "V2"]))
        library.connect().execute(
            f'COPY (FROM "table") TO ? (COMPRESSION {codec}, PARQUET_VERSION {version})', [str(path)]
        )
        try:
            pq.read_table(path)
        except OSError:  # pyarrow refuses the deltas that DuckDB's V2 writes for far-apart 32-bit values
            with pytest.raises(mf.FormatError):
                mf.read_parquet(path)
            return
    read_like_pyarrow(path, "gpu")


@pytest.mark.parametrize("kind", NUMBERS, ids=str)
def test_each_type_in_each_encoding(kernels, tmp_path, kind):
    column = numbers(np.random.default_rng(0), kind, 70, "some")
    encodings = {encoding: encoding for encoding in encodings_of(kind)}
    table = pa.table(dict.fromkeys([*encodings, "indexed"], column))
    path = written(tmp_path, table, use_dictionary=["indexed"], column_encoding=encodings, compression="none")
    read_like_pyarrow(path, "gpu")


def test_timestamps_of_96_bits(kernels, tmp_path):
    column = numbers(np.random.default_rng(0), pa.timestamp("ns"), 99, "some")
    path = written(
        tmp_path, {"a": column, "b": column}, use_deprecated_int96_timestamps=True, use_dictionary=["a"]
    )
    read_like_pyarrow(path, "gpu")


def test_timestamps_of_96_bits_beyond_what_nanoseconds_hold(kernels, tmp_path):
    julian_days = np.array([0, 1, -1, 1_721_426, 5_373_484, 2**31 - 1])  # the years 1 and 9999 among them
    column = pa.array((julian_days - 2_440_588) * 86_400, pa.timestamp("s"))
    read_like_pyarrow(written(tmp_path, {"a": column}, use_deprecated_int96_timestamps=True), "gpu")


def test_a_dictionary_that_falls_back_within_a_chunk(kernels, tmp_path):
    column = numbers(np.random.default_rng(0), pa.int64(), 600)
    path = written(tmp_path, {"a": column}, dictionary_pagesize_limit=1000, write_batch_size=100)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    assert chunk.data_page_offset - chunk.dictionary_page_offset < 2000
    read_like_pyarrow(path, "gpu")


@pytest.fixture
def mixed(tmp_path):
    random, rows = np.random.default_rng(1), MOST_ROWS // 2
    vectors = pa.FixedSizeListArray.from_arrays(numbers(random, pa.float32(), rows * 3), 3)
    columns = {
        "key": random.integers(0, 10, rows),
        "flag": numbers(random, pa.bool_(), rows, "some"),
        "items": lists(random, pa.int16(), rows, "runs", 20).cast(pa.large_list(pa.int16())),
        "bits": lists(random, pa.bool_(), rows, "some"),
        "vector": vectors.view(pa.list_(pa.int32(), 3)),
    }
    return written(
        tmp_path, columns, row_group_size=rows // 2 + 7, data_page_size=rows // 2, write_batch_size=rows // 5
    )


@pytest.mark.parametrize("filters", [None, [("key", "<", 3)], [("key", ">", 1), ("flag", "=", True)]])
def test_chunks_that_span_waves_with_rows_dropped(kernels, monkeypatch, mixed, filters):
    monkeypatch.setattr(pipeline, "PARCEL_BYTES", MOST_ROWS)
    read_like_pyarrow(mixed, "gpu", filters=filters)


def test_long_lists_get_wide_offsets_and_come_back_narrow(kernels, monkeypatch, mixed):
    monkeypatch.setattr(results, "LARGEST_OFFSET", 100)
    assert read_like_pyarrow(mixed, "gpu", columns=["bits"])["bits"].offsets.dtype == np.int64


def test_device_memory_stays_within_the_setting(kernels, tmp_path):
    random, rows = np.random.default_rng(0), MOST_ROWS * 8
    columns = {"a": numbers(random, pa.int64(), rows), "b": lists(random, pa.int64(), rows, longest=4)}
    path = written(tmp_path, columns, row_group_size=rows // 8, compression="none", use_dictionary=False)
    mf.configure(parquet_scratch=MOST_ROWS * 48)
    with mf.using(mf.Statistics(mf.get_resource())) as counted:
        table = read_like_pyarrow(path, "gpu", filters=pa.compute.field("a") > 2**62 + 2**61)
    assert table.nbytes < MOST_ROWS * 30 < path.stat().st_size / 4
    assert counted.stats().peak_bytes <= table.nbytes + MOST_ROWS * 48 + MOST_ROWS + 1024


def test_a_page_beyond_the_setting_goes_to_the_host(kernels, mixed):
    mf.configure(parquet_scratch=100)
    assert "parquet_scratch" in read_like_pyarrow(mixed, "host").host_reasons["key"]


def test_it_reads_with_no_pinned_memory_to_spare(kernels, mixed):
    with mf.using(mf.Limit(mf.PinnedMemory(), 1)):
        read_like_pyarrow(mixed, "gpu", columns=["key"])


def test_other_codecs_and_types_give_their_reason(kernels, tmp_path):
    columns = {"a": [1, 2], "b": [1, 2], "c": ["x", "y"]}
    table = read_like_pyarrow(
        written(tmp_path, columns, compression={"a": "snappy", "b": "gzip", "c": "none"})
    )
    assert table.decoded_by == {"a": "gpu", "b": "host", "c": "host"}
    assert "GZIP" in table.host_reasons["b"]
    assert "string" in table.host_reasons["c"]


def test_kernels_that_cannot_be_built_leave_the_column_to_the_host(kernels, monkeypatch, mixed):
    class Unbuildable:
        def load(self, device):
            raise LookupError("no such target")

    monkeypatch.setattr(obstacles, "KERNELS", (Unbuildable(),))
    assert "no such target" in read_like_pyarrow(mixed, "host").host_reasons["key"]


def test_a_read_does_not_wait_for_the_default_stream(gpu, mixed):
    mf.read_parquet(mixed)
    with mf.testing.paused(gpu.default_stream):
        assert set(mf.read_parquet(mixed).decoded_by.values()) == {"gpu"}


def test_every_kernel_compiles_for_sm_90_once(tmp_path):
    code = """
        import sys
        from memferry.parquet.pipeline import KERNELS
        assert all(len(kernel.binary(90).cubin) > 1000 for kernel in KERNELS)
        print("triton" in sys.modules)
    """
    caches = {"XDG_CACHE_HOME": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert [run_python(code, **caches) for _ in range(2)] == ["True", "False"]
