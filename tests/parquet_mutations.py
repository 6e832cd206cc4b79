import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from parquet_support import are_equal, lists, numbers, written

import memferry as mf

RANDOM = np.random.default_rng(0)
PLAIN = {"use_dictionary": False, "compression": "none", "data_page_version": "1.0"}
ORIGINALS = {
    "dictionary": (numbers(RANDOM, pa.int64(), 90, "runs", 9), {**PLAIN, "use_dictionary": True}),
    "snappy": (numbers(RANDOM, pa.int64(), 90, "some", 3), {**PLAIN, "compression": "snappy"}),
    "zstd": (numbers(RANDOM, pa.int32(), 90, "some", 3), {"compression": "zstd", "data_page_version": "2.0"}),
    "lists": (lists(RANDOM, pa.int8(), 30, "some", 3), {**PLAIN, "use_dictionary": True}),
    "lists, V2": (lists(RANDOM, pa.bool_(), 30, "some"), {**PLAIN, "data_page_version": "2.0"}),
    "deltas": (
        pa.array(RANDOM.integers(0, 9, 150, np.int32)),
        {**PLAIN, "column_encoding": "DELTA_BINARY_PACKED"},
    ),
    "split": (numbers(RANDOM, pa.float16(), 20, "some"), {**PLAIN, "column_encoding": "BYTE_STREAM_SPLIT"}),
}


def mutations(data, count, seed):
    """Two in three hit the pages, and the others the footer."""
    random = np.random.default_rng(seed)
    pages_end = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for index in range(count):
        mutated = bytearray(data)
        for _ in range(random.choice([1, 1, 3]) if index % 3 else 1):
            at = random.integers(4, pages_end) if index % 3 else random.integers(pages_end, len(data))
            mutated[at] = random.choice([mutated[at] ^ 1 << random.integers(8), random.integers(256), 255, 0])
        yield bytes(mutated)


def check_mutations(folder, name, count):
    """Each is refused, or read as pyarrow reads it."""
    column, options = ORIGINALS[name]
    path = written(
        folder, {"a": column}, store_schema=False, write_statistics=False, row_group_size=100, **options
    )
    original, refusals = pq.read_table(path), []
    for index, mutated in enumerate(mutations(path.read_bytes(), count, len(name))):
        path.write_bytes(mutated)
        try:
            actual = mf.read_parquet(path).to_arrow()
        except mf.FormatError as error:
            refusals.append(str(error))
            continue
        try:
            expected = pq.read_table(path)
        except (OSError, ValueError, pa.ArrowException):
            expected = original  # the damage was to something that does not bear on the values
        assert are_equal(actual, expected), f"mutation {index}:\n{actual}\nis not\n{expected}"
    assert 0 < len(refusals) < count
    assert all(str(path) in message for message in refusals)
