"""Devices that are less obliging than lavapipe, and machines with no usable one."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
import vulkan_support
from support import SIZES, GiB, MiB, assert_same, noise, run_python
from typer.testing import CliRunner

import memferry as mf
from memferry.backends.device import backend_of
from memferry.backends.vulkan.memory_types import Property
from memferry.cli.info import gather
from memferry.cli.main import app
from memferry.testing import paused

pytestmark = pytest.mark.usefixtures("vulkan")
needs_validation = pytest.mark.skipif(
    not vulkan_support.has_validation(), reason="needs the validation layer"
)


def facts_of(device):
    return next(facts for facts in gather()["devices"] if facts["name"] == device.name)


def move_every_way(device):
    for seed, nbytes in enumerate(SIZES):
        source, pinned = noise(nbytes, seed=seed), mf.pinned_empty(nbytes, np.uint8, device=device)
        mf.to_host(mf.to_device(source, device), out=pinned)
        back = mf.to_host(mf.to_device(pinned, stream=device.stream(), wait=False).result()[3:], wait=False)
        assert_same(back.result(), source[3:])
    tree = [noise(nbytes, seed=nbytes) for nbytes in range(1, 3000, 61)]
    for back, source in zip(mf.to_host(mf.to_device(tree, device)), tree, strict=True):
        assert_same(back, source)


@pytest.mark.parametrize("staging", ["imported", "mapped"])
def test_either_kind_of_staging(second_device, staging):
    device = second_device(staging=staging)
    move_every_way(device)
    assert facts_of(device)["staging"] == staging


@pytest.fixture
def incoherent_device(vulkan, second_device, quirks):
    types = backend_of(vulkan).context.adapter.memory_types
    stripped = [
        dataclasses.replace(kind, properties=kind.properties & ~Property.HOST_COHERENT) for kind in types
    ]
    return lambda **options: second_device(
        partial(quirks.without_coherence, **options), {"nonCoherentAtomSize": 256}, memory_types=stripped
    )


def test_memory_that_is_not_coherent(incoherent_device):
    device = incoherent_device()
    move_every_way(device)
    assert not facts_of(device)["imports_host_memory"]


def test_direct_io_with_staging_memory_that_no_disk_can_reach(incoherent_device, tmp_path, monkeypatch):
    monkeypatch.setattr("memferry.files.saving.DIRECT_FROM_BYTES", 0)
    mf.save(tmp_path / "noise.npy", mf.to_device(noise(MiB), incoherent_device(unpinnable=True)))
    assert_same(np.load(tmp_path / "noise.npy"), noise(MiB))


def test_device_memory_is_dedicated_to_its_buffer(second_device):
    import vulkan as vk

    extensions = []

    def spying(find_function):
        allocate = vk.ffi.cast("int(*)(void*, void*, void*, void*)", find_function("vkAllocateMemory"))

        @vk.ffi.callback("int(void*, VkMemoryAllocateInfo*, void*, void*)")
        def spy(device, request, allocator, memory):
            extension = vk.ffi.cast("VkMemoryDedicatedAllocateInfo*", request.pNext)
            extensions.append(extension and int(vk.ffi.cast("uintptr_t", extension.buffer)))
            return allocate(device, request, allocator, memory)

        extensions.append(spy)  # to keep it alive
        return {"vkAllocateMemory": int(vk.ffi.cast("uintptr_t", spy))}

    array = mf.empty(MiB, np.uint8, second_device(spying))
    assert mf.vulkan.export(array).buffer == extensions[-1]


def test_that_test_would_notice_a_missing_flush(second_device, quirks, affine):
    array = mf.to_device(noise(MiB, np.uint32), second_device(quirks.without_coherence, staging="mapped"))
    mf.vulkan.dispatch(affine, [array, array], groups=9, push=1)
    assert not np.array_equal(mf.to_host(array), noise(MiB, np.uint32) + 1)


@pytest.mark.parametrize("obstacle", ["no extension", "alignment", "invalid handle", "out of memory"])
def test_host_memory_that_cannot_be_imported_is_staged(second_device, obstacle):
    import vulkan as vk

    @vk.ffi.callback("int(void*, int, void*, void*)")
    def refuse(*_):
        return -2 if obstacle == "out of memory" else -1000072003

    refusing = {"vkGetMemoryHostPointerPropertiesEXT": int(vk.ffi.cast("uintptr_t", refuse))}
    changes = {
        "no extension": {"extensions": frozenset()},
        "alignment": {"limits": {"minImportedHostPointerAlignment": GiB}},
    }.get(obstacle, {"functions": lambda _: refusing})
    device = second_device(staging="imported", **changes)
    move_every_way(device)
    assert f"{device} cannot import host memory" in " ".join(gather()["slower_paths"])


@pytest.mark.parametrize("how", ["submitting", "polling", "silently"])
@pytest.mark.parametrize("nbytes", [SIZES[0], SIZES[-1]])
def test_a_lost_device_raises_and_the_others_go_on(vulkan, second_device, quirks, affine, how, nbytes):
    device, gate = second_device(quirks.losable), vulkan.stream()
    array = mf.to_device(noise(nbytes), device)
    device.synchronize()
    with paused(gate):
        array.stream.wait(gate)
        pending = mf.to_host(array, stream=array.stream, wait=False)
        quirks.lose(how)
    for use in (
        pending.result,
        device.synchronize,
        lambda: mf.to_host(array),
        lambda: mf.to_device(noise(nbytes), device),
        lambda: mf.vulkan.dispatch(affine, [array, array], groups=1, push=0),
    ):
        with pytest.raises(mf.DeviceError, match="device was lost"):
            use()
    for other in (vulkan, "cpu:0"):
        assert_same(mf.to_host(mf.to_device(noise(nbytes), other), pinned=True), noise(nbytes))


def with_heaps_of(nbytes, device):
    return [
        dataclasses.replace(kind, heap_bytes=nbytes)
        for kind in backend_of(device).context.adapter.memory_types
    ]


@pytest.mark.parametrize("limit", ["maxMemoryAllocationSize", "maxBufferSize", "the heap"])
def test_an_array_past_the_largest_allocation(vulkan, second_device, limit):
    if limit == "the heap":
        device = second_device(memory_types=with_heaps_of(99 * MiB, vulkan))
    else:
        device = second_device(limits={limit: 99 * MiB})
    with pytest.raises(mf.OutOfMemory, match=f"largest allocation is {99 * MiB:,} bytes"):
        mf.empty(99 * MiB + 1, np.uint8, device)
    assert mf.empty(90 * MiB, np.uint8, device).nbytes == 90 * MiB


def test_a_loop_that_runs_ahead_of_the_device_reuses_what_it_dropped(vulkan, second_device, affine):
    device, gate = second_device(), vulkan.stream()
    kept, allocations = mf.empty((50, 64), np.uint32, device), backend_of(device).allocations
    before = allocations.count
    with paused(gate), mf.using(mf.DriverPool(device)):
        device.default_stream.wait(gate)
        for step in range(50):
            temporary = mf.zeros(64, np.uint32, device)
            mf.vulkan.dispatch(affine, [temporary, temporary], groups=1, push=step)
            mf.vulkan.dispatch(affine, [temporary, kept[step]], groups=1, push=0)
            del temporary
        assert allocations.count == before + 1
    assert mf.to_host(kept).tolist() == [[step] * 64 for step in range(50)]


def test_a_request_waits_for_memory_whose_free_is_queued(vulkan, second_device):
    device, gate = second_device(memory_types=with_heaps_of(64 * MiB, vulkan)), vulkan.stream()
    source, stream = mf.DriverPool(device), device.stream()
    with source.allocate(57 * MiB), ThreadPoolExecutor(1) as thread:
        with paused(gate):
            stream.wait(gate)
            source.allocate(3 * MiB, stream).close()
            request = thread.submit(source.allocate, device.free_bytes + MiB)
            assert not wait([request], 0.05).done
        request.result().close()


def test_buffers_are_shared_by_the_compute_and_the_transfer_family(vulkan):
    """Lavapipe has one family, so there only the request can be looked at."""
    import vulkan as vk

    from memferry.backends.vulkan.context import QueueName
    from memferry.backends.vulkan.forms import FormSet

    context = dataclasses.replace(backend_of(vulkan).context, compute=QueueName(0), transfer=QueueName(3))
    forms = FormSet(context, 0)
    for name in ("buffer", "foreign_buffer"):
        request = vk.ffi.cast("VkBufferCreateInfo*", forms.addresses[name])
        assert request.sharingMode == vk.VK_SHARING_MODE_CONCURRENT
        assert list(request.pQueueFamilyIndices[0 : request.queueFamilyIndexCount]) == [0, 3]


def test_the_number_of_allocations_is_kept_within_the_limit(second_device):
    source = mf.DeviceMemory(second_device(limits={"maxMemoryAllocationCount": 5}))
    buffers = [source.allocate(1) for _ in range(4)]
    with pytest.raises(mf.OutOfMemory):
        source.allocate(1)
    buffers.pop().close()
    assert source.allocate(1).nbytes == 1


def test_a_pool_shares_more_where_allocations_are_few(second_device):
    pool = mf.Pool(mf.DriverPool(second_device(limits={"maxMemoryAllocationCount": 50})))
    assert len({buffer.ptr for buffer in [pool.allocate(3 * MiB) for _ in range(100)]}) == 100


def test_the_budget_is_kept(vulkan, second_device):
    import vulkan as vk

    @vk.ffi.callback("void(void*, VkPhysicalDeviceMemoryProperties2*)")
    def report(physical_device, properties):
        heaps = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT*", properties.pNext)
        heaps.heapBudget, heaps.heapUsage = [GiB] * 16, [GiB - 100 * MiB] * 16

    functions = {"vkGetPhysicalDeviceMemoryProperties2": int(vk.ffi.cast("uintptr_t", report))}
    device = second_device(lambda _: functions, extensions=frozenset({"VK_EXT_memory_budget"}))
    with pytest.raises(mf.OutOfMemory, match="100 MiB free"):
        mf.empty(101 * MiB, np.uint8, device)
    assert mf.empty(99 * MiB, np.uint8, device).nbytes == 99 * MiB


def test_many_small_buffers_take_few_allocations(second_device):
    device = second_device(kind="discrete")
    buffers = [mf.get_resource(device).allocate(4096) for _ in range(100_000)]
    assert len({buffer.ptr for buffer in buffers}) == 100_000
    assert backend_of(device).allocations.count <= 64


@pytest.mark.parametrize(("kind", "idle_bytes"), [("discrete", 256 * MiB), ("integrated", 64 * MiB)])
def test_an_integrated_gpu_keeps_less_idle(second_device, kind, idle_bytes):
    assert mf.get_resource(second_device(kind=kind)).max_idle_bytes == idle_bytes


def test_there_is_no_managed_memory():
    with pytest.raises(mf.DeviceError, match="cannot do that"):
        mf.ManagedMemory().allocate(1)


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("sys.modules['vulkan'] = None", "[vulkan] extra"),
        ("sys.modules['vulkan'] = type(sys)('a folder of that name')", "[vulkan] extra"),
        ("sys.meta_path.insert(0, NoLoader())", "libvulkan.so.1, is not installed"),
        ("os.environ.update(VK_DRIVER_FILES='none.json', VK_ICD_FILENAMES='none.json')", "no Vulkan driver"),
        ("import vulkan; vulkan.vkEnumerateInstanceVersion = lambda: 0x401000", "loader has Vulkan 1.1"),
        ("import vulkan; age(vulkan)", "has Vulkan 1.0, and memferry needs 1.2"),
    ],
)
def test_with_no_usable_device_the_reason_is_given_and_the_rest_works(sabotage, cause):
    printed = run_python(f"""
        import os, sys, numpy, memferry as mf

        class NoLoader:
            def find_spec(self, name, *_):
                if name == "vulkan":
                    raise OSError("as the package does when it cannot open the library")

        def age(vk, describe=[]):
            describe.append(vk.vkGetPhysicalDeviceProperties)
            def older(*arguments):
                properties = describe[0](*arguments)
                properties.apiVersion = 0x400000
                return properties
            vk.vkGetPhysicalDeviceProperties = older

        {sabotage}
        try:
            mf.device("vulkan:0")
        except mf.DeviceError as error:
            print(error)
        other = None if {cause == "no Vulkan driver"} else "cpu:0"  # starting CUDA takes seconds
        print(mf.to_host(mf.to_device(numpy.arange(3), other)), "vulkan" in str(mf.devices()))
    """)
    assert cause in printed
    assert printed.endswith("[0 1 2] False")


def test_other_devices_load_no_vulkan():
    code = "import sys, numpy, memferry as mf; mf.to_device(numpy.ones(3)); print('vulkan' in sys.modules)"
    assert run_python(code) == "False"


def test_info_shows_the_memory_types_and_their_uses(vulkan):
    uses = [use for kind in facts_of(vulkan)["memory_types"] for use in kind["uses"]]
    assert sorted(uses) == ["device", "read-back", "upload"]
    printed = CliRunner().invoke(app, ["info"]).stdout
    assert all(word in printed for word in ("type 0", "HOST_CACHED", "read-back"))


def test_the_benchmark_compares_with_wgpu_and_another_back_end():
    code = """
        import memferry as mf
        from memferry.cli.bench import measure
        from memferry.cli.bench.transfers import vulkan
        from memferry.cli.main import app
        twin = vulkan.cuda_twin
        vulkan.cuda_twin = lambda device: twin(device) or mf.device("cpu:0")
        measure.ROUNDS, measure.ROUND_S = 1, 0.002
        app(["bench", "transfers", "--device", "vulkan:0", "--largest", "64KiB", "--json"])
    """
    # wgpu's calls are not ours to validate.
    rows = json.loads(run_python(code, VK_INSTANCE_LAYERS=""))["rows"]
    transfers = {f"{verb} {size} KiB" for verb in ("Upload", "Read back") for size in (4, 64)}
    for peer, others in (
        ("wgpu", set()),
        ("memferry on CUDA", {"16 live buffers of 4 KiB: free and allocate"}),
    ):
        assert {row["case"] for row in rows if row["against"] == peer} == transfers | others
    assert any("Vulkan allocations" in row["case"] and row["met"] for row in rows)


@pytest.mark.parametrize("staging", ["imported", "mapped"])
def test_exit_with_arrays_alive_and_work_in_flight(affine, staging):
    code = f"""
        import numpy as np, memferry as mf
        from memferry.backends.device import backend_of
        from memferry.backends.vulkan import backend, instance
        backend.NVIDIA = instance.find_adapters()[0].vendor if {staging == "imported"} else None
        array = mf.to_device(np.zeros(9 << 20, np.uint32), "vulkan:0")
        mf.vulkan.dispatch({affine!r}, [array, array], groups=9, push=1)
        print(mf.to_host(array[-1]), backend_of(array.device).maps_staging)
        mf.vulkan.dispatch({affine!r}, [array, array], groups=9, push=1)
        transfers = [mf.to_host(array, pinned=pinned, wait=False) for pinned in (True, False, False)]
    """
    assert run_python(code) == f"1 {staging == 'mapped'}"


@needs_validation
def test_the_device_is_destroyed_at_exit():
    """Only then does the layer complain of what the user has left on it."""
    code = """
        import memferry as mf, vulkan as vk
        vk.vkCreateFence(vk.ffi.cast("VkDevice", mf.vulkan.handles().device), vk.VkFenceCreateInfo(), None)
    """
    run_python(code)
    assert vulkan_support.take_messages().count("has not been destroyed") == 1


@needs_validation
def test_the_validation_layer_is_listening():
    import vulkan as vk

    device = vk.ffi.cast("VkDevice", mf.vulkan.handles().device)
    vk.vkDestroyFence(device, vk.vkCreateFence(device, vk.VkFenceCreateInfo(flags=0x80), None), None)
    assert "VUID-VkFenceCreateInfo-flags" in vulkan_support.take_messages()
