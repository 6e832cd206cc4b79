import os

import numpy as np
import pytest
from support import SIZES, MiB, assert_same, noise

import memferry as mf
from memferry.transfer.open_file import OpenFile

BYTE = np.dtype(np.uint8)


def opened(path, flags=os.O_RDWR | os.O_CREAT):
    return OpenFile(os.open(path, flags), str(path))


@pytest.mark.parametrize("nbytes", SIZES)
def test_lanes_write_and_read_a_file(device, tmp_path, nbytes):
    data, file = noise(nbytes), opened(tmp_path / "raw")
    mf.copy(file.view(3, data.shape, BYTE), mf.to_device(data)).wait()
    assert (tmp_path / "raw").read_bytes()[3:] == data.tobytes()
    assert_same(mf.to_host(mf.to_device(file.view(3, data.shape, BYTE))), data)


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_short_file_is_named(device, tmp_path, nbytes):
    (tmp_path / "short").write_bytes(bytes(nbytes - 1))
    with pytest.raises(mf.FormatError, match="short ends before"):
        mf.to_device(opened(tmp_path / "short").view(0, (nbytes,), BYTE))


def test_a_refused_write_is_named(device, tmp_path):
    (tmp_path / "kept").touch()
    target = opened(tmp_path / "kept", os.O_RDONLY).view(0, (9,), BYTE)
    with pytest.raises(OSError, match="kept"):
        mf.copy(target, mf.zeros(9, BYTE)).wait()


@pytest.mark.parametrize("offset", [0, 3, 65536 - 5])
def test_direct_access_keeps_the_bytes_around_it(device, tmp_path, offset):
    sizes, gaps = [5 * MiB + 1, 7, 70_000, 9 * MiB], [0, 0, 100, 200_001]
    expected = bytearray(noise(15 * MiB, seed=9))
    (tmp_path / "raw").write_bytes(expected)
    file, arrays, views = opened(tmp_path / "raw"), [noise(size, seed=size) for size in sizes], []
    file.bypass_cache(os.O_RDWR)
    for array, gap in zip(arrays, gaps, strict=True):
        views.append(file.view(offset + gap, array.shape, BYTE))
        expected[offset + gap : offset + gap + len(array)] = array.tobytes()
        offset += gap + len(array)
    mf.copy(views, mf.to_device(arrays)).wait()
    assert (tmp_path / "raw").read_bytes() == expected
    for loaded, array in zip(mf.to_host(mf.to_device(views[::-1])), arrays[::-1], strict=True):
        assert_same(loaded, array)
