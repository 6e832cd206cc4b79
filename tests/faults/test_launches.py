"""A kernel's launch fails: the error is clear, nothing leaks, and the next call works."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from loader_support import on_host
from operations import Bench, noting, spread_over
from parquet_support import read_like_pyarrow, written

import memferry as mf
from memferry.backends.functions import HostFunction
from memferry.kernels.launch import Kernel
from memferry.loader import placing
from memferry.parquet import pipeline

ROWS = 12
BAGS = [list(range(row % 3)) for row in range(ROWS)]
# nvCOMP's check runs only beside nvCOMP.
PARQUET_KERNELS = [kernel for kernel in pipeline.KERNELS if kernel is not pipeline.CHECK_NVCOMP]


def read(path):
    read_like_pyarrow(path, "gpu", filters=[("id", "!=", 4)])


def load(path):
    columns = {"id": "id", "bag": "bag", "padded": mf.Feature("bag", pad_to=1, fill=-1)}
    (batch,) = map(on_host, mf.Loader(path, ROWS, columns=columns, framework=None))
    assert batch["id"].tolist() == list(range(ROWS))
    assert batch["bag"][0].tolist() == list(itertools.chain(*BAGS))
    assert batch["padded"].tolist() == [[*bag, -1][:1] for bag in BAGS]


@pytest.fixture
def path(tmp_path):
    table = {"id": np.arange(ROWS), "bag": pa.array(BAGS, pa.list_(pa.int64()))}
    return written(tmp_path, table, compression="snappy", row_group_size=ROWS // 2)


def refused(kernel, device):
    """On a GPU, the driver itself refuses blocks of 2,048 threads."""

    def refuse(grid, arguments):
        raise mf.DeviceError("cannot launch a kernel")

    if device.kind == "cpu":
        return HostFunction(refuse)
    oversized = Kernel(kernel.module, kernel.name, warps=64)
    oversized.binary = kernel.binary
    return oversized.load(device)


@pytest.mark.parametrize("call", [read, load])
def test_each_kernel_is_refused(kernels, tmp_path, path, call):
    bench = Bench(kernels, tmp_path)
    for kernel in PARQUET_KERNELS if call is read else placing.KERNELS.values():
        with pytest.MonkeyPatch.context() as patch, noting(kernel.name):
            patch.setitem(kernel._loaded, kernels, refused(kernel, kernels))
            with pytest.raises(mf.DeviceError, match="cannot launch a kernel"):
                call(path)
            bench.check_tidy()
    call(path)


@pytest.mark.parametrize("call", [read, load])
def test_a_launch_fails_amid_other_waves(kernels, tmp_path, path, monkeypatch, call):
    if kernels.kind != "cpu":
        pytest.skip("only the interpreter's launches can be counted")
    bench, launches, interpret = Bench(kernels, tmp_path), Counter(), Kernel.interpret

    def counted(kernel, *arguments):
        launches[kernel] += 1
        if launches.total() == failing:
            raise mf.DeviceError("cannot launch a kernel")
        interpret(kernel, *arguments)

    monkeypatch.setattr(Kernel, "interpret", counted)
    monkeypatch.setattr(pipeline, "PARCEL_BYTES", 1)
    failing = None
    call(path)
    assert launches[pipeline.PLACE_VALUES] > 2
    for failing in spread_over(launches.total(), 4):
        launches.clear()
        with noting(f"launch {failing}"):
            with pytest.raises(mf.DeviceError, match="cannot launch a kernel"):
                call(path)
            bench.check_tidy()
    failing = None
    call(path)
