"""PyTorch, JAX and the protocols, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import MiB, assert_same, noise

import memferry as mf
from memferry.loader.frameworks import framework_named

TORCH_TYPES = ["bool", "uint8", "int64", "uint32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
TORCH_TYPES += ["complex64", "complex32", "float4_e2m1fn_x2"]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", TORCH_TYPES)
def test_a_tensor_stays_a_tensor(device, name):
    raw = torch.from_numpy(noise((3, 16), bool if name == "bool" else np.uint8).view(np.uint8))
    moved = mf.to_device(raw.view(getattr(torch, name)))
    back = mf.to_host(moved)
    assert (moved.device.type, moved.dtype, back.dtype) == (device.kind, getattr(torch, name), moved.dtype)
    assert torch.equal(back.view(torch.uint8), raw)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_tensors_with_one_element_or_none(device, shape, dtype):
    tensor = torch.full(shape, 3, dtype=dtype)
    assert torch.equal(mf.to_host(mf.to_device(tensor)), tensor)


def test_results_are_detached_and_keep_channels_last(device):
    source = torch.nn.Parameter(torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    moved = mf.to_device(source)
    for result in (moved, mf.to_host(moved)):
        assert (type(result), result.requires_grad, result.stride()) == (torch.Tensor, False, source.stride())
        assert torch.equal(result.cpu(), source)


@pytest.mark.parametrize(
    "pick", [lambda t: t[:, ::2], lambda t: t.T[1:], lambda t: t[:1].expand(5, 8), torch.conj]
)
@pytest.mark.parametrize("rows", [6, 6000])  # a short extent is downloaded whole, a long one packed first
def test_lazy_and_strided_tensors(device, pick, rows):
    source = torch.rand(rows, 8, dtype=torch.complex64)
    on_device = pick(mf.to_device(source))
    assert torch.equal(mf.to_host(on_device), pick(source))
    assert torch.equal(mf.to_device(on_device).cpu(), pick(source))


@pytest.mark.parametrize("on_device", [False, True])
def test_copy_into_a_strided_tensor(device, on_device):
    target, source = mf.zeros((600, 800), "float32", framework="torch"), torch.rand(400, 600).T
    mf.copy(target[:, ::2], mf.to_device(source) if on_device else source).wait()
    assert torch.equal(target[:, ::2].cpu(), source)
    assert not target[:, 1::2].any()


def test_a_strided_tensor_from_inference_mode_can_be_filled():
    with torch.inference_mode():
        target = torch.zeros(4, 6)
    framework_named("torch").assign(target[:, ::2], torch.ones(4, 3))  # as `copy` does on a GPU
    assert target.sum(0).tolist() == [4, 0] * 3


def test_autograd_notices_a_copy_into_a_saved_tensor(device):
    weight = torch.nn.Parameter(mf.to_device(torch.ones(3)))
    loss = (weight * weight).sum()
    mf.copy(weight, torch.zeros(3)).wait()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


ODD_TENSORS = {
    "sparse": lambda: torch.ones(2).to_sparse(),
    "compressed rows": lambda: torch.eye(2).to_sparse_csr(),
    "meta": lambda: torch.ones(2, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "quantised": lambda: torch.empty(2, dtype=torch.qint8),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_tensors_without_plain_memory_are_refused(device, kind):
    with pytest.raises(TypeError, match="cannot be moved"):
        mf.to_device(ODD_TENSORS[kind]())


def test_a_lazily_negated_tensor_and_a_subclass(device):
    source = mf.to_device(torch.tensor([1 + 2j, 3 - 4j]))
    assert mf.to_host(source.conj().imag).tolist() == [-2, 4]
    assert mf.to_host(source.real.as_subclass(type("Tagged", (torch.Tensor,), {}))).tolist() == [1, 3]


def test_swapped_complex_numbers_become_a_tensor(device):
    assert mf.to_host(mf.to_device(np.array([1 + 2j], ">c16"), framework="torch")).tolist() == [1 + 2j]


def test_a_type_that_the_framework_lacks_is_refused(device):
    with pytest.raises(TypeError, match="PyTorch has no dtype for datetime64"):
        mf.to_device(np.zeros(2, "M8[s]"), framework="torch")
    with pytest.raises(TypeError, match="jax_enable_x64"):
        mf.to_device(np.zeros(2), framework="jax")


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_jax_takes_our_memory_with_no_copy(device, dtype, wait):
    source = noise((MiB, 3), dtype).T
    moved = mf.to_device({"x": source}, framework="jax", wait=wait)
    result = (moved if wait else moved.result())["x"]
    assert isinstance(result, jax.Array)
    assert mf.get_resource().stats().used_bytes == source.nbytes
    assert_same(np.asarray(result), source)
    assert_same(mf.to_host(result), source)


def test_jax_arrays_are_sources_but_not_targets(device):
    source = jnp.arange(12).reshape(3, 4) * 2
    assert_same(mf.to_host(mf.to_device(source)), np.asarray(source))
    assert_same(np.asarray(mf.to_host(mf.to_device(source), framework="jax")), np.asarray(source))
    with pytest.raises(ValueError, match="read-only"):
        mf.copy(source, np.asarray(source))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array(device):
    tensor = mf.to_device(torch.arange(24).reshape(4, 6))[1:, ::2]
    assert_same(mf.to_host(OnlyDLPack(tensor)), tensor.cpu().numpy())


def test_numpy_results_are_for_the_cpu_device(device):
    if device.kind == "cpu":
        assert_same(mf.to_device(noise(MiB), framework="numpy"), noise(MiB))
    else:
        with pytest.raises(ValueError, match="numpy"):
            mf.to_device(noise(4), framework="numpy")
