import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import MiB, assert_same, noise

import memferry as mf
from memferry.testing import paused

SHADERS = Path(__file__).with_name("shaders")
EXAMPLE = Path(__file__).parents[2] / "examples" / "close_pairs.py"

pytestmark = pytest.mark.usefixtures("vulkan")


def words(count, seed=0):
    return noise(count, np.uint32, seed)


@pytest.mark.parametrize("count", [1, 1000, 3 * MiB])
def test_a_shader_runs_between_copies_that_nobody_waited_for(vulkan, affine, count):
    source, target, stream = mf.empty(count, np.uint32), mf.empty(count, np.uint32), vulkan.stream()
    with paused(vulkan.default_stream):
        mf.copy(source, words(count))
        mf.vulkan.dispatch(
            affine, [source, target], groups=64, push=[7], constants={"factor": 3}, stream=stream
        )
        download = mf.to_host(target, wait=False)
        assert not download.done()
    assert_same(download.result(), words(count) * 3 + 7)


@pytest.mark.parametrize("count", [1024, 20 * MiB])
def test_a_shader_does_not_overwrite_what_a_copy_still_reads(affine, count):
    array = mf.to_device(words(count))
    with paused(array.stream):
        before = mf.to_host(array, wait=False)
        mf.vulkan.dispatch(affine, [array[-64:]] * 2, groups=1, push=1)
    assert_same(before.result(), words(count))
    assert_same(mf.to_host(array[-64:]), words(count)[-64:] + 1)


def test_shaders_on_different_streams_follow_each_other(vulkan, affine):
    array, first = mf.to_device(words(999)), vulkan.stream()
    with paused(first):
        for stream in (first, vulkan.stream(), None):
            mf.vulkan.dispatch(affine, [array, array], groups=4, push=1, constants=[2], stream=stream)
    assert_same(mf.to_host(array), words(999) * 8 + 7)


def test_dropped_arrays_are_not_reused_before_the_shader_has_run(vulkan, affine):
    stream, target = vulkan.stream(), mf.empty(999, np.uint32)
    with paused(stream):
        mf.vulkan.dispatch(affine, [mf.to_device(words(999)), target], groups=1, push=0, stream=stream)
        others = [mf.to_device(words(999, seed=1)) for _ in range(20)]
        assert_same(mf.to_host(others[-1]), words(999, seed=1))
    assert_same(mf.to_host(target), words(999))


def test_each_queued_dispatch_keeps_its_own_arrays_and_constants(vulkan, affine):
    source, targets = mf.to_device(words(10)), [mf.empty(10, np.uint32) for _ in range(200)]
    with paused(vulkan.default_stream):
        for addend, target in enumerate(targets):
            mf.vulkan.dispatch(affine, [source, target], groups=1, push=addend)
    assert_same(np.stack(mf.to_host(targets)), words(10) + np.arange(200, dtype=np.uint32)[:, None])


def test_threads_dispatch_at_once(vulkan, affine):
    def work(seed):
        array = mf.to_device(words(5000, seed), stream=vulkan.stream())
        for _ in range(50):
            mf.vulkan.dispatch(affine, [array, array], groups=2, push=seed)
        assert_same(mf.to_host(array), words(5000, seed) + np.uint32(50 * seed))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_slice_and_a_buffer_are_bound_as_they_lie(affine):
    target = mf.zeros(256, np.uint32)
    with mf.get_resource().allocate(256) as source:
        mf.copy(source, words(64))
        mf.vulkan.dispatch(affine, (source, target[64:128]), groups=1, push=np.uint32(0))
    assert_same(mf.to_host(target), np.pad(words(64), (64, 128)))


def test_numbers_take_the_shaders_types_and_offsets():
    target = mf.empty(13, np.float64)
    mf.vulkan.dispatch(
        SHADERS / "echo.spv",
        [mf.to_device(np.float32([0.25])), target],
        groups=(1, 2, 3),
        push=[-4, (1, 2.5), 1e100, np.float32([5, 6]), [[7, 8], [9, 10]]],
        constants={"flag": True, 5: -2, "wide": 1e-100},
    )
    assert mf.to_host(target).tolist() == [1, -2, 1e-100, 0.25, -4, 1, 2.5, 1e100, 5, 6, 8, 2, 3]


@pytest.mark.parametrize("push", [b"\5\0\0\0", np.array((5,), [("addend", "u4")]), np.array([5])])
def test_push_constants_as_bytes_or_arrays(affine, push):
    array = mf.zeros(3, np.uint32)
    mf.vulkan.dispatch(np.frombuffer(affine, np.uint32), [array, array], groups=1, push=push)
    assert mf.to_host(array).tolist() == [5, 5, 5]


def test_no_groups_is_no_work(affine):
    target = mf.zeros(3, np.uint32)
    mf.vulkan.dispatch(affine, [mf.empty(0, np.uint32), target], groups=0, push=1)
    assert not mf.to_host(target).any()


def test_pipelines_are_reused_and_only_idle_ones_make_room(second_device, affine, monkeypatch):
    import vulkan as vk

    from memferry.vulkan import pipelines

    built, build = [], vk.vkCreateComputePipelines
    monkeypatch.setattr(
        vk, "vkCreateComputePipelines", lambda *arguments: built.append(1) or build(*arguments)
    )
    monkeypatch.setattr(pipelines, "KEPT_PIPELINES", 2)
    array = mf.to_device(np.ones(1, np.uint32), second_device())

    def multiply(*factors):
        for factor in factors:
            mf.vulkan.dispatch(bytearray(affine), [array, array], groups=1, push=0, constants=[factor])
        return len(built)

    gate = mf.device("vulkan:0").stream()
    with paused(gate):
        array.stream.wait(gate)
        assert multiply(2, 3, 5, 2, 3, 5) == 3
    assert mf.to_host(array) == 900
    assert (multiply(7), multiply(5), multiply(2)) == (4, 4, 5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda code: b"", "not SPIR-V"),
        (lambda code: (SHADERS / "affine.comp").read_text(), "not SPIR-V"),
        (lambda code: SHADERS / "affine.comp", "not SPIR-V"),
        (lambda code: code[:-1], "not SPIR-V"),
        (lambda code: code[:-4], "cut short"),
        (lambda code: code[:20] + bytes(400), "damaged"),
        (lambda code: code.replace(b"\x0f\0\7\0\5\0\0\0", b"\x0f\0\7\0\0\0\0\0"), "no compute shader"),
        (lambda code: SHADERS / "image.spv", "binding 0 is not a single buffer"),
    ],
)
def test_what_is_no_usable_shader_is_refused(affine, spoil, cause):
    with pytest.raises(mf.FormatError, match=cause):
        mf.vulkan.dispatch(spoil(affine), [mf.empty(1, "u4")] * 2, groups=1, push=0)


def test_a_shader_cut_anywhere_is_refused(affine):
    array = mf.empty(1, "u4")
    for nbytes in range(0, len(affine), 4):
        with pytest.raises(mf.FormatError):
            mf.vulkan.dispatch(affine[:nbytes], [array, array], groups=1, push=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda array: {"spirv": None}, "SPIR-V as bytes"),
        (lambda array: {"arrays": array}, "must be a list"),
        (lambda array: {"arrays": [array]}, r"bindings \[0, 1\], and 1 arrays"),
        (lambda array: {"arrays": [array, np.zeros(3)]}, "array 1 must be an mf.Array"),
        (lambda array: {"arrays": [array, mf.empty(3, "u4", "cpu:0")]}, "not on cpu:0"),
        (lambda array: {"arrays": [array[::2], array]}, "gaps"),
        (lambda array: {"arrays": [array[1:], array]}, "multiple of"),
        (lambda array: {"arrays": [array[:0], array]}, "empty"),
        (lambda array: {"groups": 1.5}, "an int"),
        (lambda array: {"groups": -1}, "from 0 to"),
        (lambda array: {"groups": (1, 1 << 31)}, "from 0 to"),
        (lambda array: {"groups": (1, 1, 1, 1)}, "one to three"),
        (lambda array: {"push": None}, "takes 1 push constants, not 0"),
        (lambda array: {"push": [-1]}, "uint32, which cannot hold -1"),
        (lambda array: {"push": [0.5]}, "cannot hold 0.5"),
        (lambda array: {"push": b"ab"}, "4 bytes, not 2"),
        (lambda array: {"push": bytes(8)}, "4 bytes, not 8"),
        (lambda array: {"constants": {4: 1}}, "no specialisation constant 4.*'factor'"),
        (lambda array: {"constants": {1: 1 << 20}}, "work group"),
        (lambda array: {"stream": mf.device("cpu:0").stream()}, "belongs to cpu:0"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_runs(affine, change, cause):
    array = mf.zeros(64, np.uint32)
    arguments = {"spirv": affine, "arrays": [array, array], "groups": 1, "push": 1} | change(array)
    with pytest.raises((TypeError, ValueError, mf.DeviceError), match=cause):
        mf.vulkan.dispatch(**arguments)
    assert not mf.to_host(array).any()


def test_what_the_device_cannot_do_is_refused(second_device, affine):
    array = mf.zeros(
        512, np.uint32, second_device(limits={"maxStorageBufferRange": 1024, "maxPushConstantsSize": 0})
    )
    with pytest.raises(ValueError, match="binds up to 1,024"):
        mf.vulkan.dispatch(affine, [array, array], groups=1, push=1)
    with pytest.raises(mf.DeviceError, match="4 bytes of push constants"):
        mf.vulkan.dispatch(affine, [array[:9]] * 2, groups=1, push=1)
    with pytest.raises(mf.DeviceError, match=r"SPIR-V 1\.9"):
        mf.vulkan.dispatch(affine[:5] + b"\x09" + affine[6:], [array[:9]] * 2, groups=1, push=1)
    with pytest.raises(ValueError, match="array 1 is on vulkan:0"):
        mf.vulkan.dispatch(affine, [array, mf.zeros(1, "u4")], groups=1, push=1)


def test_shared_memory_is_counted_with_the_constants_that_size_it(second_device):
    array = mf.zeros(1, np.uint32, second_device(limits={"maxComputeSharedMemorySize": 1024}))
    mf.vulkan.dispatch(SHADERS / "shared.spv", [array], groups=1)
    assert mf.to_host(array)[0] == 7
    with pytest.raises(mf.DeviceError, match="1,044 bytes of shared memory"):
        mf.vulkan.dispatch(SHADERS / "shared.spv", [array], groups=1, constants={"COUNT": 26})


@pytest.mark.parametrize(
    ("name", "need"),
    [("float_atomics", "SPV_EXT_shader_atomic_float_add"), ("addresses", "bufferDeviceAddress")],
)
def test_what_the_device_was_not_made_with_is_refused(name, need):
    with pytest.raises(mf.DeviceError, match=f"needs {need}, .*adopt"):
        mf.vulkan.dispatch(SHADERS / f"{name}.spv", [mf.zeros(4, np.uint32)], groups=1)


def test_the_example_reads_back_only_the_pairs_that_it_found():
    printed = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True).stdout
    assert "pairs, all verified" in printed
    assert 0 < int(printed.splitlines()[1].split()[0].replace(",", "")) < MiB
