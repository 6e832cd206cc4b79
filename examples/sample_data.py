"""Parquet files for the training examples."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PIXELS = [f"pixel{index}" for index in range(64)]
COUNTS = [f"count{index}" for index in range(4)]
IDS = ["user", "ad"]
DEVICES = ["desktop", "phone", "tablet"]
TOPIC_COUNT = 50


def write_digits(folder: Path) -> tuple[Path, Path]:
    """1,500 images to train on, sorted by label as exports often are, and 297 to test on.

    scikit-learn's handwritten digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    table = pa.table(
        [*(digits.data / 16).astype(np.float32).T, digits.target.astype(np.int32)], [*PIXELS, "label"]
    )
    paths = folder / "train.parquet", folder / "test.parquet"
    pq.write_table(table[:1500].sort_by("label"), paths[0], row_group_size=100)
    pq.write_table(table[1500:], paths[1])
    return paths


def write_clicks(folder: Path, days: int = 4, rows_a_day: int = 10_000) -> Path:
    """A made-up click log in Hive partitions, with nulls, strings, large ids and lists."""
    random = np.random.default_rng(0)
    for day in range(days):
        counts = random.lognormal(1, 1, (len(COUNTS), rows_a_day)).astype(np.float32)
        device, ad = random.integers(0, 3, rows_a_day), random.integers(0, 40, rows_a_day)
        offsets = np.r_[0, np.cumsum(random.integers(0, 5, rows_a_day))].astype(np.int32)
        appeal = np.log1p(counts[0]) + device + 2 * np.sin(ad) - 3.5
        table = {
            "clicked": random.logistic(size=rows_a_day) < appeal,
            "user": random.integers(0, 500, rows_a_day) * 2**33,
            "ad": ad * 1_000_003,
            "device": np.array(DEVICES)[device],
            "topics": pa.ListArray.from_arrays(offsets, random.integers(0, TOPIC_COUNT, offsets[-1])),
        }
        for name, values in zip(COUNTS, counts, strict=True):
            table[name] = pa.array(values, mask=random.random(rows_a_day) < 0.1)
        (folder / f"day={day}").mkdir()
        pq.write_table(pa.table(table), folder / f"day={day}" / "clicks.parquet", row_group_size=2000)
    return folder
