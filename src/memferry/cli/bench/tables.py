"""The tables that the Parquet and loader benchmarks read."""

from typing import Any

import numpy as np
import pyarrow as pa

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
