import gzip
import io

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import MiB, assert_same, noise

import memferry as mf


def store(npy, array, version=None):
    with npy.open("wb") as file:
        np.lib.format.write_array(file, array, version)


def with_header(header, data=b"", version=b"\x01\x00"):
    return b"\x93NUMPY" + version + len(header).to_bytes(2 * version[0], "little") + header.encode() + data


@settings(max_examples=60)
@given(
    dtype=arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes(),
    shape=arrays.array_shapes(min_dims=0, max_dims=4, min_side=0),
    order=st.sampled_from("CF"),
    version=st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_numpy_and_memferry_read_each_other(device, npy, dtype, shape, order, version):
    native = noise(shape, dtype.newbyteorder("=")).copy(order)
    array = native if dtype.isnative else native.byteswap().view(dtype)
    store(npy, array, version)
    loaded = mf.load(npy)
    assert_same(mf.to_host(loaded), native)
    assert_same(mf.load(npy, framework="numpy"), native)
    for source, expected in ((array, array), (loaded, native)):
        mf.save(npy, source)
        assert_same(np.load(npy), expected)
        assert np.load(npy).flags.f_contiguous == expected.flags.f_contiguous


@pytest.mark.parametrize("framework", [None, "torch", "jax", "numpy"])
def test_a_large_swapped_fortran_array(device, npy, framework):
    array = noise((1500, 1001), np.int32)
    store(npy, np.asfortranarray(array).astype(">i4"))
    loaded = mf.load(npy, framework=framework)
    kinds = {None: mf.Array, "torch": torch.Tensor, "jax": jax.Array, "numpy": np.ndarray}
    assert isinstance(loaded, kinds[framework])
    assert_same(mf.to_host(loaded, framework="numpy"), array)


def test_out_may_have_another_layout(device, place, npy):
    array = noise((30, 20), np.int16)
    store(npy, np.asfortranarray(array).astype(">i2"))
    tensor = torch.zeros(30, 20, dtype=torch.int16, device=place)
    for out in (mf.zeros((30, 20), np.int16), tensor, np.zeros((30, 20), np.int16)):
        assert mf.load(npy, out=out) is out
        assert_same(mf.to_host(out, framework="numpy"), array)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("names", [["a", "é"], ["温度", "b\\u0041", "🙂"], [f"f{n}" for n in range(6000)]])
@pytest.mark.parametrize("wait", [True, False])
def test_records_with_any_names_and_gaps(device, npy, names, wait):
    array = noise(5, np.dtype([(name, [">i4", "u1"][n % 2]) for n, name in enumerate(names)], align=True))
    store(npy, array)
    assert mf.to_host(mf.load(npy)).tolist() == array.tolist()
    mf.save(npy, array, wait=wait)
    assert mf.inspect(npy).dtypes == {"array": array.dtype}
    assert npy.read_bytes().endswith(array.view(np.uint8).tobytes())
    assert np.load(npy, max_header_size=MiB).tolist() == array.tolist()


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_an_unaligned_header_from_python_2_and_bytes_after_the_array(device, npy):
    header = "{'descr': '>i8', 'fortran_order': False, 'shape': (2L,), }\n"
    npy.write_bytes(with_header(header, np.array([1, 2, 3], ">i8").tobytes()))
    assert mf.to_host(mf.load(npy)).tolist() == [1, 2]


def test_a_pickle_is_never_run(cpu, npy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    store(npy, np.array([Trap()]))
    with pytest.raises(mf.FormatError, match=r"brutes\.NPY holds pickled"):
        mf.load(npy)
    assert not (tmp_path / "sprung").exists()


def described(descr="'<f4'", shape="(2,)"):
    return with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", bytes(8))


DAMAGED = {
    "is empty": b"",
    "starts with": b"1,2,3\n4,5,6\n",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "gzip": gzip.compress(b"anything", mtime=0),
    "a pickle": b"\x80\x04\x95\x10\x20\x30\x40\x50 and so on",
    "version 4.0": b"\x93NUMPY\x04\x00" + bytes(40),
    "the limit": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "cut short": described(shape="(1000000, 1000000)"),
    "too large": described(shape=f"(0, {2**62})"),
    "negative": described(shape="(-1, -2)"),
    "at most 64": described(shape=str((1,) * 65)),
    "pickled": described("[('a', '|O')]"),
    "not a plain type": described("'|V0'"),
    "not a valid dtype": described("'nothing'"),
    "damaged header": with_header("[" * 9000),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(cpu, npy, cause):
    npy.write_bytes(DAMAGED[cause])
    with pytest.raises(mf.FormatError, match=rf"brutes\.NPY.*{cause}"):
        mf.load(npy)


def test_every_truncation_is_refused(cpu, npy):
    whole = io.BytesIO()
    np.save(whole, np.arange(4))
    for length in range(whole.tell()):
        npy.write_bytes(whole.getvalue()[:length])
        with pytest.raises(mf.FormatError, match="brutes"):
            mf.load(npy)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (np.ones(2, ml_dtypes.bfloat16), {}, "cannot hold dtype bfloat16"),
        (np.ones(2, [("a", ml_dtypes.bfloat16)]), {}, "cannot hold dtype"),
        (torch.zeros(2, dtype=torch.uint8).view(torch.float8_e5m2), {}, "cannot hold dtype"),
        (np.array([None]), {}, "Python objects"),
        ({"a": np.ones(2)}, {}, "one array"),
        (np.ones(2), {"metadata": {"a": "b"}}, "cannot hold metadata"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(cpu, npy, data, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mf.save(npy, data, **options)
    assert not npy.exists()
