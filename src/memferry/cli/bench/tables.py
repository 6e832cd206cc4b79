"""The tables that the Parquet and loader benchmarks read."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memferry.parquet.workers import in_parallel

CLICK_ROW_BYTES = 4 + 13 * 4 + 26 * 8
DENSE = [f"dense{index}" for index in range(13)]
SPARSE = [f"sparse{index}" for index in range(26)]
CARDINALITIES = dict(zip(SPARSE, np.geomspace(4, 40_000_000, len(SPARSE)).astype(int).tolist(), strict=True))


def click_log(rows: int, seed: int = 0) -> Any:
    """An int32 label, 13 float32 columns of which half are 20% null, and 26 log-uniform int64 ids."""
    names = ["label", *DENSE, *SPARSE]

    def column(index: int) -> Any:
        random, name = np.random.default_rng([seed, index]), names[index]
        if name in CARDINALITIES:
            return pa.array(
                np.exp(random.random(rows) * np.log(CARDINALITIES[name] + 1)).astype(np.int64) - 1
            )
        if name in DENSE:
            counts = np.floor(random.lognormal(2, 2, rows)).astype(np.float32)
            return pa.array(np.log1p(counts), mask=random.random(rows) < 0.2 if index % 2 else None)
        return pa.array((random.random(rows) < 0.25).astype(np.int32))

    return pa.table(in_parallel(column, range(len(names)), remote=False), names)


def wide(nbytes: int) -> Any:
    """1,000 columns: float32 measurements and int32 codes by turns."""
    rows = max(nbytes // 4000, 1)

    def column(index: int) -> Any:
        random = np.random.default_rng(index)
        return random.integers(0, 1000, rows, np.int32) if index % 2 else random.random(rows, np.float32)

    return pa.table(in_parallel(column, range(1000), remote=False), [f"c{index}" for index in range(1000)])


def embeddings(nbytes: int) -> Any:
    """An id, and a list of 768 floats."""
    rows = max(nbytes // (768 * 4), 1)
    floats = np.random.default_rng(0).standard_normal(rows * 768, np.float32)
    vectors = pa.ListArray.from_arrays(np.arange(0, len(floats) + 1, 768, dtype=np.int32), floats)
    return pa.table({"id": np.arange(rows), "vector": vectors})


def strings(nbytes: int) -> Any:
    """An id, and six columns of text of about 20 bytes with from 10 to a million distinct values."""
    rows = max(nbytes // 150, 1)

    def column(power: int) -> Any:
        numbers = pa.array(np.random.default_rng(power).integers(0, 10**power, rows) * 2_654_435_761)
        return pc.binary_join_element_wise("item", numbers.cast(pa.string()), "/a/")

    texts = in_parallel(column, range(1, 7), remote=False)
    return pa.table([np.arange(rows), *texts], ["id", *[f"text{index}" for index in range(6)]])
