import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memferry as mf


def numbered(folder, *files, extra=None):
    """Files of row groups of these sizes. `id` counts the rows, and `extra` makes more columns from it."""
    folder.mkdir(exist_ok=True)
    first = 0
    for index, groups in enumerate(files):
        ids = np.arange(first, first + sum(groups))
        table = pa.table({"id": ids, **(extra(ids) if extra else {})})
        with pq.ParquetWriter(folder / f"part-{index:03}.parquet", table.schema) as writer:
            for start, rows in zip(np.cumsum([0, *groups]), groups, strict=False):
                writer.write_table(table.slice(start, rows), row_group_size=max(rows, 1))
        first += len(ids)
    return folder


def on_host(batch):
    return mf.to_host(batch, framework="numpy")


def ids_of(batches):
    return [on_host(batch["id"]).tolist() for batch in batches]


def flat(lists):
    return [item for some in lists for item in some]


def background_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("memferry-ahead")]


def used_bytes(device):
    return mf.get_resource(device).stats().used_bytes
