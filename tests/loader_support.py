import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memferry as mf

EXAMPLES = Path(__file__).parents[1] / "examples"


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


def torchrun(ranks, script, *arguments):
    """What CPU processes that talk over gloo on loopback print."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    finished = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", script, *map(str, arguments)],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
