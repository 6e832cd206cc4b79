import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memferry as mf

PUBLIC_FILES = sorted(Path(os.environ.get("PARQUET_TESTING", "/nonexistent")).rglob("*.parquet"))

INTEGERS = [pa.int8(), pa.uint8(), pa.int16(), pa.uint16(), pa.int32(), pa.uint32(), pa.int64(), pa.uint64()]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
TIMES = [pa.date32(), pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.duration("ns")]
NUMBERS = [*INTEGERS, *FLOATS, *TIMES, pa.bool_()]
NULLS = ["none", "some", "runs", "all"]


def null_mask(random, count, pattern):
    if pattern == "runs":
        return np.repeat(random.random(count // 37 + 1) < 0.4, 37)[:count]
    return random.random(count) < {"none": 0, "some": 0.2, "all": 1}[pattern]


def numbers(random, kind, count, nulls="none", distinct=None):
    """Random bits, or a few of them with runs among them."""
    if kind == pa.bool_():
        values = random.random(count) < 0.5
    else:
        values = random.integers(0, 256, count * kind.byte_width, np.uint8).view(f"i{kind.byte_width}")
        if kind in TIMES:
            values = values >> 12
    if distinct and count:
        picks = random.integers(0, min(distinct, count), count)
        values = values[np.where(null_mask(random, count, "runs"), 0, picks)]
    return pa.array(values, mask=null_mask(random, count, nulls)).view(kind)


def lists(random, kind, count, nulls="none", distinct=None, longest=9):
    missing = null_mask(random, count, nulls)
    offsets = np.r_[0, np.cumsum(random.integers(0, longest, count) * ~missing)]
    elements = numbers(random, kind, int(offsets[-1]), nulls, distinct)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), elements, mask=pa.array(missing))


def _comparable(array):
    """Floats by their bits, as NaN equals nothing; and dictionaries by their values."""
    if pa.types.is_dictionary(array.type):
        return _comparable(array.dictionary_decode())
    if pa.types.is_floating(array.type):
        return array.view(pa.type_for_alias(f"int{array.type.bit_width}"))
    if isinstance(array.type, pa.ListType | pa.LargeListType) and pa.types.is_floating(array.type.value_type):
        return array.view(
            (pa.large_list if pa.types.is_large_list(array.type) else pa.list_)(
                pa.type_for_alias(f"int{array.type.value_type.bit_width}")
            )
        )
    return array


def are_equal(actual, expected):
    if not actual.schema.equals(expected.schema, check_metadata=True) or len(actual) != len(expected):
        return False
    return not len(actual) or all(
        pa.chunked_array(map(_comparable, ours.chunks)).equals(
            pa.chunked_array(map(_comparable, theirs.chunks))
        )
        for ours, theirs in zip(actual.columns, expected.columns, strict=True)
    )


def read_like_pyarrow(source, by=None, **options):
    """Read with both, and require the same table; with `by`, also who decoded every column."""
    table = mf.read_parquet(source, **options)
    options.pop("trusted", None)
    actual, expected = table.to_arrow(), pq.read_table(source, **options)
    actual.validate(full=True)
    assert are_equal(actual, expected), f"{actual}\nis not\n{expected}"
    assert (table.num_rows, table.column_names) == (expected.num_rows, expected.column_names)
    if by is not None:
        assert set(table.decoded_by.values()) == {by}, table.host_reasons
    return table


def written(folder, columns, name="t.parquet", **options):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)
    return path
