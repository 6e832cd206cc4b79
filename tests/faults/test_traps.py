"""Traps that other libraries fell into, and that no test of one feature covers."""

import ctypes
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import tripwires
from loader_support import flat, ids_of, numbered
from operations import Bench
from parquet_support import read_like_pyarrow, written
from support import ForeignStream, KiB, MiB, eventually, noise

import memferry as mf
from memferry.backends import cuda_setup
from memferry.loader.reading import Reader
from memferry.parquet import nvcomp
from memferry.testing import paused


def test_freeing_unpooled_memory_waits_for_its_stream(device, stream):
    buffer = mf.DeviceMemory(device).allocate(MiB, stream)
    with ThreadPoolExecutor(1) as thread, paused(stream):
        assert wait([thread.submit(buffer.close)], timeout=0.05).not_done


@pytest.mark.parametrize("is_parked", [False, True])
def test_an_event_that_was_never_recorded_frees_nothing(cpu, relays, is_parked):
    """The driver calls such an event complete."""
    pool, stream, other = mf.Pool(mf.DeviceMemory(cpu)), cpu.stream(), cpu.stream()
    with tripwires.laid_for(relays, cpu) as wires, paused(stream):
        with pool.allocate(2 * MiB, stream) as busy:
            address = busy.ptr
            busy.record_stream(ForeignStream(stream) if is_parked else stream)
        with wires["record"].armed(1, "for good") as tripped:
            later = [pool.allocate(2 * MiB, other) for _ in range(3)]
        assert tripped != [0]
        assert address not in [buffer.ptr for buffer in later]


def test_pinned_sizes_are_not_rounded_to_a_power_of_two_and_go_back(device):
    pool = mf.Pool(mf.PinnedMemory(device))
    with mf.using(pool):
        array = mf.pinned_empty(33 * MiB, "uint8")
    assert pool.stats().reserved_bytes <= 34 * MiB
    del array
    eventually(lambda: pool.trim() or not pool.stats().reserved_bytes)
    assert pool.stats().reserved_bytes == 0


@pytest.mark.parametrize(("version", "address"), [(12080, 0), (12090, 0), (13000, 13000), (14010, 13000)])
def test_the_batch_copy_is_called_only_in_the_form_of_cuda_13(monkeypatch, version, address):
    monkeypatch.setattr(cuda_setup, "driver_version", lambda: version)
    monkeypatch.setattr(cuda_setup, "find_function", lambda name, form: form)
    assert cuda_setup.find_batch_copy() == address


def test_an_nvcomp_before_version_6_is_not_called(monkeypatch):
    old = types.SimpleNamespace(nvcompBatchedZstdDecompressAsync=types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "nvidia.libnvcomp", types.SimpleNamespace(load_library=lambda: old))
    assert nvcomp._library.__wrapped__() is None


def test_nvcomp_sees_only_trusted_files(kernels, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(nvcomp, "is_available", asked.append)
    path = written(tmp_path, pa.table({"a": np.arange(9)}), compression="zstd")
    for trusted in (False, True):
        mf.read_parquet(path, trusted=trusted)
        assert len(asked) == trusted


@pytest.fixture
def hungry_nvcomp(kernels, monkeypatch):
    """Stands in for it on a CPU device. Gives the sizes of scratch memory that the calls got."""
    if kernels.kind != "cpu":
        pytest.skip("the stand-in reads the device's memory")
    scratch_sizes = []

    def decompress(arrays, count, scratch, nbytes, stream):
        stream.synchronize()
        scratch_sizes.append(nbytes)
        *blocks, _, sizes = [(ctypes.c_int64 * count).from_address(address) for address in arrays]
        assert nbytes >= 3 * sum(blocks[3])
        ctypes.memset(scratch, 0xFF, nbytes)
        for index, (source, source_bytes, target, target_bytes) in enumerate(zip(*blocks, strict=True)):
            data = pa.decompress(ctypes.string_at(source, source_bytes), target_bytes, "zstd", asbytes=True)
            ctypes.memmove(target, data, target_bytes)
            sizes[index] = target_bytes
        ctypes.memset(arrays[4], 0, 4 * count)

    monkeypatch.setattr(nvcomp, "is_available", lambda device: True)
    monkeypatch.setattr(nvcomp, "scratch_bytes", lambda count, largest, total, stream: 3 * total)
    monkeypatch.setattr(nvcomp, "decompress", decompress)
    return scratch_sizes


def test_nvcomps_scratch_memory_counts_against_the_setting(hungry_nvcomp, tmp_path):
    options = {"compression": "zstd", "row_group_size": KiB, "use_dictionary": False}
    path = written(tmp_path, {"a": np.arange(6 * KiB)}, **options)
    mf.configure(parquet_scratch=64 * KiB)
    with mf.using(mf.Statistics(mf.get_resource())) as counted:
        table = read_like_pyarrow(path, "gpu", trusted=True)
    assert len(hungry_nvcomp) > 1
    assert counted.stats().peak_bytes <= table.nbytes + 65 * KiB
    mf.configure(parquet_scratch=24 * KiB)  # enough for a page, but not for its scratch memory too
    assert "parquet_scratch" in read_like_pyarrow(path, "host", trusted=True).host_reasons["a"]
    read_like_pyarrow(path, "gpu")


def test_a_failure_of_nvcomp_leaves_nothing_behind(hungry_nvcomp, kernels, tmp_path):
    path, bench = written(tmp_path, {"a": np.arange(9)}, compression="zstd"), Bench(kernels, tmp_path)
    with (
        mock.patch.object(nvcomp, "decompress", side_effect=mf.DeviceError("nvCOMP failed")),
        pytest.raises(mf.DeviceError, match="nvCOMP failed"),
    ):
        mf.read_parquet(path, trusted=True)
    bench.check_tidy()
    read_like_pyarrow(path, "gpu", trusted=True)


def test_version_2_pages_that_are_stored_plain_or_have_no_values(kernels, tmp_path):
    incompressible = pa.array(noise(200, np.int64), mask=np.arange(200) % 3 == 0)
    table = pa.table({"plain": incompressible, "empty": pa.nulls(200, pa.int32())})
    path = written(tmp_path, table, compression="snappy", data_page_version="2.0", use_dictionary=False)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    assert chunk.total_compressed_size == chunk.total_uncompressed_size
    read_like_pyarrow(path, "gpu")


@pytest.mark.parametrize("move", [mf.to_device, lambda batch: next(iter(mf.prefetch([batch])))])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(device, move):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 3), torch.ones(5, 3)], enforce_sorted=False)
    moved = move(packed)
    # Results on a CPU device are CPU tensors too, but their memory is the pool's, and cannot be resized.
    assert moved.batch_sizes.is_cpu
    assert moved.batch_sizes.untyped_storage().resizable()
    assert moved.batch_sizes.data_ptr() != packed.batch_sizes.data_ptr()
    output = torch.nn.RNN(3, 4).to(moved.data.device)(moved)[0]
    assert torch.nn.utils.rnn.pad_packed_sequence(output)[1].tolist() == [2, 5]
    assert torch.equal(mf.to_host(moved).batch_sizes, packed.batch_sizes)


def test_a_dlpack_export_that_is_a_copy_is_no_target(cpu):
    array = np.zeros(9, np.uint8)
    copier = types.SimpleNamespace(
        __dlpack__=lambda **options: array.__dlpack__(**options, copy=True),
        __dlpack_device__=array.__dlpack_device__,
    )
    assert not mf.to_host(mf.to_device(copier)).any()
    with pytest.raises(ValueError, match="read-only"):
        mf.copy(copier, noise(9))


def test_the_stream_that_a_cuda_array_interface_names_is_waited_for(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        tensor = torch.empty(999, dtype=torch.uint8, device="cuda").fill_(1)
        interface = {**tensor.__cuda_array_interface__, "version": 3, "stream": stream.cuda_stream}
        torch.cuda._sleep(200_000_000)
        tensor.fill_(7)
    assert (mf.to_host(types.SimpleNamespace(__cuda_array_interface__=interface)) == 7).all()


def test_wide_list_rows_stay_within_the_budget(device, tmp_path):
    def wide(ids):
        return {"wide": pa.array(list(noise((len(ids), 2 * KiB), np.int32)))}

    source = numbered(tmp_path, [50] * 40, extra=wide)
    with mf.using(mf.Statistics(mf.get_resource(device))) as counted:
        loader = mf.Loader(source, 10, shuffle=True, max_bytes=6 * MiB, framework=None)
        assert sorted(flat(ids_of(loader))) == list(range(2000))
    assert 0 < counted.stats().peak_bytes <= 6 * MiB


def test_host_memory_does_not_grow_with_each_shard(device, tmp_path):
    source = numbered(tmp_path, *[[8000]] * 60)
    host, before = mf.get_resource(kind="host"), pa.total_allocated_bytes()
    held = [
        pa.total_allocated_bytes() - before + host.stats().used_bytes
        for _ in mf.Loader(source, 4000, max_bytes=MiB, framework=None)
    ]
    assert max(held) < 60 * 8000 * 8 // 3


def test_the_loop_runs_no_python_for_each_column_of_each_batch(cpu, tmp_path):
    def calls_in_a_pass(columns, batch_size):
        source = numbered(
            tmp_path / f"{columns}", [1000], extra=lambda ids: {f"c{index}": ids for index in range(columns)}
        )
        loader, calls = mf.Loader(source, batch_size), []
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
        return len(calls)

    narrow, wide = (calls_in_a_pass(columns, 5) - calls_in_a_pass(columns, 500) for columns in (1, 40))
    assert wide < 2 * narrow


@pytest.mark.parametrize("batches", [1, None])
def test_no_decoding_thread_outlives_a_pass(cpu, tmp_path, batches):
    source = numbered(tmp_path, *[[100, 100]] * 3)
    for count, _ in enumerate(mf.Loader(source, 50, framework=None), start=1):
        if count == batches:
            break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("memferry-parquet")]


@contextmanager
def capturing_an_increment():
    """The capture is of PyTorch's strictest kind, and must survive the block."""
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda").add_(0)
    with torch.cuda.graph(graph):
        counter.add_(1)
        yield
    graph.replay()
    assert counter.item() == 1


class Gate:
    """Holds the second of a thread's steps until the capture has begun."""

    def __init__(self):
        self.steps, self.opened, self.passed = 0, threading.Event(), threading.Event()

    def around(self, step):
        def gated(*arguments):
            self.steps += 1
            assert self.steps == 1 or self.opened.wait(60)
            result = step(*arguments)
            if self.steps == 2:
                self.passed.set()
            return result

        return gated

    def open_during_a_capture(self):
        with capturing_an_increment():
            self.opened.set()
            has_passed = self.passed.wait(60)
            time.sleep(0.2)  # for the work that follows the step
        assert has_passed


@pytest.mark.parametrize("framework", ["torch", None])
def test_a_graph_capture_survives_a_loader_at_work(gpu, tmp_path, monkeypatch, framework):
    gate, source = Gate(), numbered(tmp_path, [20_000] * 12)
    monkeypatch.setattr(Reader, "read", gate.around(Reader.read))
    batches = iter(mf.Loader(source, 1000, shuffle=True, max_bytes=4 * MiB, framework=framework))
    first = next(batches)
    gate.open_during_a_capture()
    assert sorted(flat(ids_of([first, *batches]))) == list(range(240_000))


def test_a_graph_capture_survives_prefetch_at_work(gpu):
    gate = Gate()
    batches = iter(mf.prefetch(map(gate.around(lambda value: torch.full((9 * MiB,), value)), range(4))))
    first = next(batches)
    gate.open_during_a_capture()
    assert [batch.unique().item() for batch in (first, *batches)] == [0, 1, 2, 3]


def test_a_batch_of_copies_is_refused_in_a_capture_and_leaves_it_whole(gpu):
    sources = [torch.ones(99, device="cuda") for _ in range(8)]
    targets = [torch.empty_like(source) for source in sources]
    with capturing_an_increment(), pytest.raises(mf.DeviceError, match="capturing"):
        mf.copy(targets, sources)
