"""The real libraries on a GPU. Each test is a process of its own, and rests on few assumptions."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import threading
from functools import partial

import numpy as np
import pytest
from sharing_support import isolated
from support import GiB, MiB, eventually, run_python

import memferry as mf
from memferry.backends.discovery import cuda_survey
from memferry.cli.bench.sharing.cases import run_program
from memferry.testing import paused
from memferry.traces.reading import read_trace

pytestmark = [
    pytest.mark.skipif(not cuda_survey()[0], reason="needs a GPU"),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "cupy"])), reason="needs PyTorch and CuPy"
    ),
]
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")
on_the_gpu = isolated()


@pytest.fixture(autouse=True)
def few_queues(monkeypatch):
    """With the suite's 32 queues each, contexts start slowly, and about 20 of them exhaust a card."""
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "2")


def torch_on_a_pool(**limits):
    pool = mf.Pool(mf.DriverPool(), **limits)
    mf.share(pool, torch="pool")
    import torch

    return pool, torch, partial(torch.empty, dtype=torch.uint8, device="cuda")


def share_of_device(fraction):
    return int(mf.device().total_bytes * fraction)


def held_by(name):
    return mf.memory_summary().libraries[name]


@isolated(TORCHINDUCTOR_COMPILE_THREADS="1")
def test_by_default_pytorch_keeps_its_statistics_and_its_compiled_graphs():
    mf.share()
    import torch

    compiled = torch.compile(lambda tensor: (tensor * 2).sin(), mode="reduce-overhead")
    inputs = torch.ones(MiB, device="cuda")
    for _ in range(3):
        assert torch.allclose(compiled(inputs), (inputs * 2).sin())
    assert held_by("torch").used_bytes == torch.cuda.memory_allocated() >= 4 * MiB


@on_the_gpu
def test_pytorch_draws_on_the_pool_and_empty_cache_returns_it():
    mf.share(torch="pool")
    import torch

    tensor = torch.ones(GiB, device="cuda")  # the first use starts the device
    assert torch.cuda.get_allocator_backend() == "pluggable"
    assert mf.get_resource().stats().used_bytes == held_by("torch").used_bytes == 4 * GiB
    assert (tensor[-1].item(), torch.empty(0, device="cuda").numel()) == (1, 0)
    del tensor
    torch.cuda.synchronize()
    assert mf.memory_summary().driver_pool_bytes > 3 * GiB
    torch.cuda.empty_cache()
    assert mf.memory_summary().driver_pool_bytes < GiB


@on_the_gpu
def test_pytorch_runs_out_with_its_own_error_and_goes_on():
    _, torch, empty = torch_on_a_pool(max_bytes="1GiB")
    weight = torch.ones(150 * MiB, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)CUDA out of memory.*unattributed"):
        empty(600 * MiB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        weight.sum().backward()  # in autograd's thread
    assert empty(MiB).fill_(3).sum().item() == 3 * MiB


@isolated(CUDA_DEVICE_MAX_CONNECTIONS="32")
def test_record_stream_holds_memory_back():
    _, torch, empty = torch_on_a_pool()
    side, blocker = torch.cuda.Stream(), mf.device().stream()
    empty(1).record_stream(side)
    torch.cuda.empty_cache()
    source, target = empty(64 * MiB).fill_(1), empty(64 * MiB)
    torch.cuda.synchronize()
    with paused(blocker):
        side.wait_stream(torch.cuda.ExternalStream(blocker.handle))
        with torch.cuda.stream(side):
            target.copy_(source)
        source.record_stream(side)
        del source
        empty(64 * MiB).fill_(2)
    side.synchronize()
    assert (target == 1).all().item()


@on_the_gpu
def test_pytorchs_side_streams_reuse_memory_with_no_fence():
    _, torch, empty = torch_on_a_pool()
    for priority in (0, -1):
        with torch.cuda.stream(stream := torch.cuda.Stream(priority=priority)):
            empty(1)
            torch.cuda.empty_cache()  # the hooks have heard whose the stream is
            with paused(mf.device().borrow(stream.cuda_stream, stream, True)):
                assert empty(8 * MiB).data_ptr() == empty(8 * MiB).data_ptr()


@pytest.mark.parametrize("stack", ["default", "Pool", "DeviceMemory"])
@on_the_gpu
def test_a_pytorch_graph_keeps_its_memory(stack):
    source = mf.DeviceMemory() if stack == "DeviceMemory" else mf.DriverPool()
    mf.share(None if stack == "default" else mf.Pool(source), torch="pool")
    import torch

    inputs, graph = torch.ones(4 * MiB, device="cuda"), torch.cuda.CUDAGraph()
    ((inputs + 1) * 2).sum()
    with torch.cuda.graph(graph):
        total = ((inputs + 1) * 2).sum()
    bystanders = [torch.zeros(4 * MiB, device="cuda") for _ in range(8)]
    inputs.fill_(3)
    graph.replay()
    assert total.item() == 32 * MiB
    assert not any(tensor.any().item() for tensor in bystanders)
    assert held_by("torch").cached_bytes >= 31 * MiB
    del graph, total
    assert held_by("torch").cached_bytes == 0


@pytest.mark.parametrize("allocator", ["native", "pool"])
@on_the_gpu
def test_another_threads_pinned_memory_and_summary_do_not_break_a_capture(allocator):
    mf.share(torch=allocator)
    import torch

    inputs, graph, pinned = (
        torch.ones(8, device="cuda"),
        torch.cuda.CUDAGraph(),
        mf.get_resource(kind="pinned"),
    )
    assert (inputs * 2).sum().item() == 16
    assert pinned.allocate(4 * MiB).ptr
    with torch.cuda.graph(graph):
        doubled = inputs * 2
        other = threading.Thread(target=lambda: mf.memory_summary() and pinned.allocate(4 * MiB))
        other.start()
        other.join()
    graph.replay()
    assert (doubled.sum().item(), pinned.stats().total_buffers) == (16, 2)


@on_the_gpu
def test_running_out_does_not_break_a_capture():
    _, torch, empty = torch_on_a_pool(max_bytes="1GiB")
    inputs, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    assert (inputs * 2).sum().item() == 16
    with torch.cuda.graph(graph):
        for nbytes in (2 * GiB, share_of_device(2)):
            with pytest.raises(torch.OutOfMemoryError, match="unattributed"):
                empty(nbytes)
        mf.trim()
        doubled = inputs * 2
    graph.replay()
    assert doubled.sum().item() == 16


@on_the_gpu
def test_transfers_give_pooled_tensors():
    _, torch, _ = torch_on_a_pool()
    arrays = [np.arange(count, dtype=np.float32) for count in (7, 5 * MiB)]
    for tensors in (
        mf.to_device(arrays, framework="torch"),
        mf.to_device(arrays, framework="torch", wait=False).result(),
    ):
        assert all(np.array_equal(tensor.cpu(), array) for tensor, array in zip(tensors, arrays, strict=True))
        assert torch.is_tensor(tensors[0])


@on_the_gpu
def test_what_pytorch_gives_up_on_the_pool_raises():
    mf.share(torch="pool")
    import torch

    images = torch.ones(2, 2, 8, 8, device="cuda")
    torch.backends.cudnn.benchmark = True
    for call in (
        torch.cuda.memory_allocated,
        torch.cuda.memory_snapshot,
        torch.cuda.MemPool,
        images.untyped_storage()._share_cuda_,
        partial(torch.conv2d, images, images),
    ):
        with pytest.raises(RuntimeError, match="support"):
            call()


@needs_numba
@on_the_gpu
def test_one_budget_and_one_trace(tmp_path):
    counted = mf.Statistics(mf.Limit(mf.Pool(mf.DriverPool()), 10 * MiB))
    recorder = mf.Recorder(counted, f"{tmp_path}/trace")
    mf.share(recorder, torch="pool")
    import cupy
    import torch
    from numba import cuda

    makers = [partial(torch.empty, dtype=torch.uint8, device="cuda")]
    makers += [partial(make, dtype=np.uint8) for make in (cupy.empty, cuda.device_array, mf.empty)]
    kept = [make(size * MiB) for size, make in enumerate(makers, 1)]
    for make in makers:
        with pytest.raises((MemoryError, torch.OutOfMemoryError), match="cap is 10"):
            make(MiB)
    kept.clear()
    assert (counted.stats().used_bytes, counted.stats().peak_bytes) == (0, 10 * MiB)
    recorder.close()
    assert {size * MiB for size in (1, 2, 3, 4)} <= set(
        read_trace(recorder.path).histories[0].records["nbytes"]
    )


@pytest.mark.whole_device
@on_the_gpu
def test_pytorch_can_take_what_the_drivers_pool_keeps():
    mf.share()
    import cupy
    import torch

    torch.zeros(1, device="cuda")
    before = mf.memory_summary()
    cupy.zeros(share_of_device(0.5), np.uint8)
    assert mf.memory_summary().driver_pool_bytes > share_of_device(0.49)
    tensor = torch.empty(before.free_bytes - share_of_device(0.03), dtype=torch.uint8, device="cuda")
    assert held_by("torch").used_bytes >= tensor.nbytes
    assert abs(mf.memory_summary().unattributed_bytes - before.unattributed_bytes) < 512 * MiB


@on_the_gpu
def test_starting_too_late_is_an_error():
    import torch

    torch.ones(1, device="cuda")
    with pytest.raises(mf.DeviceError, match="before the first CUDA tensor"):
        mf.share(torch="pool")


@on_the_gpu
def test_cupy_is_switched_at_any_time():
    import cupy
    import cupyx

    earlier = cupy.arange(10)
    cupy.empty(GiB, np.uint8)
    mf.share()
    assert held_by("cupy").cached_bytes < 16 * MiB
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.asarray(np.arange(MiB, dtype=np.float32))
        assert mf.get_resource().stats().used_bytes == values.nbytes
        assert (cupy.sort(-values)[0].item(), cupy.empty(0).size) == (1 - MiB, 0)
    pinned = cupyx.zeros_pinned(MiB)
    assert mf.get_resource(kind="pinned").stats().used_bytes >= pinned.nbytes
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="unattributed"):
        cupy.empty(share_of_device(2), np.uint8)
    assert earlier.sum().item() == 45
    texture, runtime = cupy.cuda.texture, cupy.cuda.runtime
    floats = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    for array in [cupy.empty(64, np.float32) for _ in range(2)]:
        linear = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=array, chDesc=floats, sizeInBytes=256
        )
        assert texture.TextureObject(
            linear, texture.TextureDescriptor(readMode=runtime.cudaReadModeElementType)
        ).ptr


@pytest.mark.parametrize("non_blocking", [True, False])
@on_the_gpu
def test_a_cupy_graph_keeps_its_memory(non_blocking):
    mf.share()
    import cupy

    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        inputs = cupy.ones(4 * MiB, np.float32)
        (inputs + 1) * 2
        stream.begin_capture()
        outputs = (inputs + 1) * 2
        graph = stream.end_capture()
        bystanders = [cupy.zeros_like(inputs) for _ in range(8)]
        inputs.fill(3)
        graph.launch(stream)
        assert (outputs.get() == 8).all()
        assert not any(array.get().any() for array in bystanders)
        bystanders.clear()
        del graph, outputs

    def came_back():
        gc.collect()
        mf.trim()
        return held_by("cupy").used_bytes < inputs.nbytes + MiB

    eventually(came_back, "the driver never said that the graph was gone", timeout_s=3)


@needs_numba
@on_the_gpu
def test_numba_draws_on_the_pool():
    mf.share()
    from numba import cuda

    array = cuda.to_device(np.arange(MiB))
    tail = array[-2:]
    del array
    assert held_by("numba").used_bytes == 8 * MiB
    assert tail.copy_to_host().tolist() == [MiB - 2, MiB - 1]
    del tail
    assert held_by("numba").used_bytes == 0


@needs_numba
@on_the_gpu
def test_numba_has_no_ipc_handle_on_the_drivers_pool():
    mf.share()
    from numba import cuda

    with pytest.raises(mf.DeviceError, match="no IPC handle"):
        cuda.to_device(np.arange(5)).get_ipc_handle()


@needs_numba
@on_the_gpu
def test_another_process_opens_a_numba_array_in_the_middle_of_a_slab():
    mf.share(mf.Pool(mf.DeviceMemory()))
    from numba import cuda

    arrays = [cuda.to_device(np.arange(3) + start) for start in (0, 10, 20)]
    ipc = arrays[1].get_ipc_handle()._ipc_handle  # which numba-cuda cannot pickle with cuda-bindings 13.4
    code = f"""
        import ctypes, numpy
        from numba import cuda
        from numba.cuda.cudadrv.driver import IpcHandle, binding
        handle = binding.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), {ctypes.string_at(ipc.handle.getPtr(), 64)!r}, 64)
        ipc = IpcHandle(None, handle, 24, offset={ipc.offset})
        print(ipc.open_array(cuda.current_context(), (3,), numpy.dtype("i8"), (8,)).copy_to_host().tolist())
    """
    assert "[10, 11, 12]" in run_python(code)


@needs_numba
@on_the_gpu
def test_numba_cannot_be_switched_late_but_is_counted():
    from numba import cuda

    array = cuda.device_array(MiB, np.uint8)
    with pytest.raises(mf.DeviceError, match="Numba has already"):
        mf.share()
    assert held_by("numba").used_bytes == array.nbytes


@needs_jax
@on_the_gpu
def test_jax_draws_on_the_drivers_pool_and_returns_what_it_was_handed():
    mf.share()
    import jax

    ones = jax.numpy.ones(GiB // 4).block_until_ready()
    assert held_by("jax").used_bytes >= ones.nbytes
    del ones
    assert jax.numpy.ones(1).sum() == 1  # a synchronisation, at which the pool must keep its memory
    eventually(lambda: GiB / 2 < mf.memory_summary().driver_pool_bytes < 4 * GiB, timeout_s=3)
    handed = mf.to_device(np.ones(GiB // 4, np.float32), framework="jax")
    assert float(handed[-1]) == 1
    del handed
    eventually(
        lambda: jax.numpy.ones(1).sum() and mf.get_resource().stats().reserved_bytes < GiB, timeout_s=3
    )


@pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="xgboost")), reason="needs XGBoost's CUDA wheel"
)
@on_the_gpu
def test_xgboost_draws_on_the_drivers_pool():
    mf.share()
    import xgboost

    mf.empty(1, "uint8")
    rows = np.random.default_rng(0).random((200_000, 50), np.float32)
    xgboost.train({"device": "cuda"}, xgboost.DMatrix(rows, rows[:, 0]), 2)
    gc.collect()
    assert mf.memory_summary().driver_pool_bytes > rows.nbytes // 4


@on_the_gpu
def test_the_summary_needs_no_sharing():
    import cupy
    import torch

    kept = torch.empty(GiB, dtype=torch.uint8, device="cuda"), cupy.empty(2 * GiB, np.uint8)
    before = mf.memory_summary()
    del kept
    after = mf.memory_summary()
    for name, nbytes in (("torch", GiB), ("cupy", 2 * GiB)):
        assert before.libraries[name].used_bytes == after.libraries[name].cached_bytes == nbytes


@pytest.mark.whole_device
def test_the_relay():
    reports = run_program(mf.device(0), "relay", ["unshared", "default", "pool"], patience_s=100)
    assert [name for name, report in reports.items() if report["failure"]] == ["unshared"], reports


def test_training_has_the_native_losses():
    native, ours = run_program(
        mf.device(0), "training", ["unshared", "stack"], steps=6, turns=1, patience_s=100
    ).values()
    for model, report in native.items():
        assert ours[model]["losses"] == report["losses"]


def test_threads_in_all_libraries():
    for report in run_program(
        mf.device(0), "threads", ["default", "pool"], seconds=3, patience_s=100
    ).values():
        assert (report["spoilt"], report["arrays"] > 0) == (0, True)
