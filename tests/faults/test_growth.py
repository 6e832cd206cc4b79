"""Ten times the input is about ten times the work, as docs/limits.md says. Work is counted, never timed."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from loader_support import flat, ids_of, numbered
from parquet_support import read_like_pyarrow, written

import memferry as mf
from memferry.files.nodes import Encoder
from memferry.memory.trace_format import ALLOCATE, HEADER, MAGIC, RECORD, TEXT, TEXT_RECORD, VERSION
from memferry.parquet.file import ParquetFile
from memferry.traces.reading import read_trace


def assert_linear(work, usual):
    few, many = work(usual), work(10 * usual)
    assert many <= 15 * few, f"{few:,} units of work became {many:,}"


@pytest.fixture
def partitioned(tmp_path):
    file = written(tmp_path, {"a": [1]})

    def make(count):
        for key in range(count):
            (folder := tmp_path / str(count) / f"key={key}").mkdir(parents=True)
            os.link(file, folder / file.name)
        return tmp_path / str(count)

    return make


def test_what_pyarrow_allocates_for_partitions(cpu, partitioned):
    """It makes a table of a dictionary's words whenever it looks one up, or merges it with another."""
    pool = pa.default_memory_pool()

    def allocated_bytes(count):
        folder, before = partitioned(count), pool.total_bytes_allocated()
        assert mf.read_parquet(folder, ["key"]).num_rows == count
        return pool.total_bytes_allocated() - before

    assert_linear(allocated_bytes, 60)


def test_no_partition_is_searched_for_among_all(cpu, partitioned, monkeypatch):
    searched, index = [], pc.index
    monkeypatch.setattr(
        pc,
        "index",
        lambda words, *rest, **options: searched.append(len(words)) or index(words, *rest, **options),
    )
    mf.read_parquet(partitioned(30))
    assert sum(searched) <= 30


def test_a_wide_file_is_opened_no_more_often_than_a_narrow_one(cpu, tmp_path, monkeypatch):
    """Each opening costs as much as the file has columns."""
    opened, open_for_pyarrow = [], ParquetFile.open_for_pyarrow
    monkeypatch.setattr(
        ParquetFile, "open_for_pyarrow", lambda file: opened.append(file) or open_for_pyarrow(file)
    )

    def columns_opened(count):
        opened.clear()
        mf.read_parquet(written(tmp_path, {f"c{index}": np.zeros(8000, np.int8) for index in range(count)}))
        return len(opened) * count

    assert_linear(columns_opened, 64)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count reads")
def test_a_loader_does_not_read_the_whole_footer_for_each_window(cpu, tmp_path):
    def bytes_read_so_far():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    def bytes_read(groups):
        source, before = numbered(tmp_path / str(groups), [10] * groups), bytes_read_so_far()
        loader = mf.Loader(source, 50, max_bytes=20_000, framework=None)
        assert flat(ids_of(loader)) == list(range(10 * groups))
        return bytes_read_so_far() - before

    bytes_read(1)  # for the imports
    assert_linear(bytes_read, 100)


@pytest.mark.parametrize("wanted", [0, 7, 19])
def test_a_row_group_that_is_read_without_the_rest_of_the_footer(cpu, tmp_path, wanted):
    table = {"id": range(40), "word": list(map(str, range(40))), "bag": [[row, None] for row in range(40)]}
    read_like_pyarrow(written(tmp_path, table, row_group_size=2), "host", filters=[("id", "=", 2 * wanted)])


def test_arrays_of_one_name_try_each_number_once():
    class Tripwire(str):
        __hash__, lookups = str.__hash__, 0

        def __eq__(self, other):
            Tripwire.lookups += 1
            return super().__eq__(other)

    encoder = Encoder()
    encoder.arrays[Tripwire("a#2")] = None
    for _ in range(50):
        encoder.encode(np.zeros(1), "a", 0, False)
    assert len(encoder.arrays) == 51
    assert Tripwire.lookups < 5


def test_a_trace_is_not_scanned_for_each_resource(cpu, tmp_path):
    def large_arrays(resources):
        names = np.array([(TEXT, 1 + number, b"pool") for number in range(resources)], TEXT_RECORD)
        events = np.zeros(1 << 15, RECORD)
        events["action"], events["resource"] = ALLOCATE, 1 + np.arange(len(events)) % resources
        (path := tmp_path / "trace").write_bytes(
            HEADER.pack(MAGIC, VERSION, 0, 0) + names.tobytes() + events.tobytes()
        )
        with mf.numpy_allocator(mf.Statistics(mf.get_resource(kind="host"))) as counted:
            assert len(read_trace(path).histories) == resources
        return counted.stats().total_buffers

    # Each resource's own records are too few to be counted, so only arrays over all events are.
    assert 0 < large_arrays(1000) < 2 * large_arrays(100)
