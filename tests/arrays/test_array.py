import functools
import types

import numpy as np
import pytest
import torch
from support import assert_same, noise

import memferry as mf

DATA = noise((6, 5, 4), np.int32)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "index",
    [np.s_[1:4], np.s_[-2:], np.s_[4:2], np.s_[::2], 3, np.s_[:, 1:3], np.s_[..., 0], np.s_[1, 2, 3], None],
)
def test_indexing_gives_views_as_in_numpy(device, order, index):
    array = mf.to_device(DATA.copy(order))
    assert_same(mf.to_host(array[index]), np.asarray(DATA[index]))
    expected = DATA.copy()
    expected[index] = ~DATA[index]
    mf.copy(array[index], np.asarray(~DATA[index])).wait()
    assert_same(mf.to_host(array), expected)


@pytest.mark.parametrize(
    ("index", "error"), [(6, IndexError), ([0], TypeError), (True, TypeError), (np.s_[::-1], ValueError)]
)
def test_other_indexing_is_refused(device, index, error):
    with pytest.raises(error):
        mf.to_device(DATA)[index]


def test_attributes(device):
    array = mf.to_device(DATA)
    assert (array.shape, array.strides, array.dtype, array.device) == (
        DATA.shape,
        DATA.strides,
        DATA.dtype,
        device,
    )
    assert (array.ndim, array.size, array.nbytes, len(array)) == (3, 120, 480, 6)
    assert array[1:].ptr == array.ptr + 80
    assert repr(array) == f"Array(shape=(6, 5, 4), dtype=int32, device='{device}')"


def test_dlpack_shares_the_memory_and_keeps_it(device):
    array = mf.to_device(np.asfortranarray(DATA))[2:]
    tensor = torch.from_dlpack(array)
    assert tensor.data_ptr() == array.ptr
    del array
    mf.zeros(DATA.shape, DATA.dtype)
    assert_same(tensor.cpu().numpy(), DATA[2:])


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_unused_capsule_lets_go(device, max_version):
    capsule = mf.zeros(3, "int8").__dlpack__(max_version=max_version)
    assert mf.get_resource().stats().live_buffers == 1
    del capsule
    assert mf.get_resource().stats().live_buffers == 0


def test_dlpack_refuses_what_it_cannot_say(device):
    with pytest.raises(BufferError, match="datetime64"):
        mf.zeros(3, "datetime64[s]").__dlpack__()
    with pytest.raises(BufferError, match="own device or the host"):
        mf.zeros(3, "int8").__dlpack__(dl_device=(2, 99))


def test_dlpack_copies_when_asked_to(device):
    array = mf.to_device(DATA)[::2]
    copier = types.SimpleNamespace(
        __dlpack__=functools.partial(array.__dlpack__, copy=True), __dlpack_device__=array.__dlpack_device__
    )
    tensor = torch.from_dlpack(copier)
    assert_same(tensor.cpu().numpy(), DATA[::2])
    tensor.zero_()
    assert_same(mf.to_host(array), DATA[::2])
    with pytest.raises(ValueError, match="read-only"):  # as the capsule is marked as a copy
        mf.copy(copier, DATA[::2])


def test_a_consumer_may_ask_for_the_host(device):
    array = mf.to_device(DATA)[::2]
    assert_same(np.from_dlpack(array, device="cpu"), DATA[::2])
    if device.kind == "cpu":
        assert np.from_dlpack(array, device="cpu", copy=False).ctypes.data == array.ptr
    else:
        with pytest.raises(BufferError, match="without a copy"):
            np.from_dlpack(array, device="cpu", copy=False)


def test_an_empty_slice_has_no_address_in_dlpack(cpu):
    empty = mf.to_device(DATA)[4:2]
    assert torch.from_dlpack(empty).untyped_storage().data_ptr() == 0
    assert np.from_dlpack(empty).shape == (0, 5, 4)


def test_numpy_reads_only_the_cpu_device(device):
    array = mf.to_device(DATA)
    if device.kind == "cpu":
        assert_same(np.asarray(array), DATA)
        assert not hasattr(array, "__cuda_array_interface__")
    else:
        with pytest.raises(TypeError, match="to_host"):
            np.asarray(array)


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
@pytest.mark.parametrize("dtype", ["float32", np.int16, torch.bfloat16, "float8_e4m3fn"])
def test_zeros_clears_reused_memory(device, dtype, framework):
    mf.to_device(noise(4096) | 1, framework=framework)
    result = mf.to_host(mf.zeros((32, 32), dtype, framework=framework), framework="numpy")
    assert result.shape == (32, 32)
    assert not any(result.tobytes())


@pytest.mark.parametrize(("framework", "kind"), [(None, np.ndarray), ("torch", torch.Tensor)])
def test_pinned_empty(device, framework, kind):
    array = mf.pinned_empty((3, 4), "float32", framework=framework)
    assert isinstance(array, kind)
    assert mf.get_resource(kind="pinned").stats().used_bytes == 48


@pytest.mark.parametrize("create", [mf.empty, mf.zeros, mf.pinned_empty])
def test_bad_shapes_and_types(device, create):
    with pytest.raises(ValueError, match="negative"):
        create((2, -1), "int8")
    with pytest.raises(TypeError, match="object"):
        create(2, object)
    with pytest.raises(mf.OutOfMemory):
        create((1 << 40, 1 << 40), "int8")
    with pytest.raises(ValueError, match="framework must be"):
        create(2, "int8", framework="tensorflow")
