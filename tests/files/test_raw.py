import os
import threading

import numpy as np
import pytest
import torch
from support import SIZES, MiB, assert_same, eventually, noise, run_python

import memferry as mf
from memferry.cli.bench.disk import evict
from memferry.cli.bench.files.cases import MEMORY_PROBE
from memferry.files import sources
from memferry.testing import paused


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw bytes é"


@pytest.mark.parametrize("nbytes", [0, 1, *SIZES])
@pytest.mark.parametrize("on_device", [True, False])
def test_round_trip(device, raw, nbytes, on_device):
    data = noise(nbytes)
    mf.write(raw, mf.to_device(data) if on_device else data)
    assert_same(np.fromfile(raw, np.uint8), data)
    result = mf.read(str(raw)) if on_device else mf.read(raw, framework="numpy")
    assert isinstance(result, mf.Array if on_device else np.ndarray)
    assert_same(mf.to_host(result), data)


def test_ranges(device, raw):
    data = noise(3 * MiB)
    data.tofile(raw)
    assert_same(mf.to_host(mf.read(raw, offset=7, nbytes="1MiB")), data[7 : 7 + MiB])
    assert_same(mf.to_host(mf.read(raw, offset="50%", framework="torch")).numpy(), data[3 * MiB // 2 :])
    assert mf.read(raw, offset=3 * MiB).shape == (0,)


def test_any_target_is_filled_in_row_order(device, place, raw):
    data = noise((60, 50), np.int32)
    raw.write_bytes(b"abc" + data.tobytes() + b"more")
    targets = [
        mf.zeros((60, 50), np.int32),
        mf.zeros((60, 100), np.int32)[:, ::2],
        torch.zeros(50, 60, dtype=torch.int32, device=place).T,
        np.zeros((60, 50), np.int32, order="F"),
        mf.pinned_empty((60, 50), np.int32),
        mf.get_resource().allocate(data.nbytes),
        bytearray(data.nbytes),
    ]
    for out in targets:
        assert mf.read(raw, offset=3, out=out) is out
        assert mf.to_host(out, framework="numpy").tobytes() == data.tobytes()


def test_any_source_is_written_in_row_order(device, place, raw):
    data = noise((60, 50), np.int32)
    tensor = torch.from_numpy(data).to(place)
    for source in (
        data.T,
        data.astype(">i4"),
        data[::-1],
        tensor.T,
        tensor[:, ::3],
        mf.to_device(data)[:, 1:],
    ):
        expected = source if isinstance(source, np.ndarray) else mf.to_host(source, framework="numpy")
        for wait in (True, False):
            mf.write(raw, source, wait=wait)
            assert mf.to_host(mf.read(raw)).tobytes() == expected.tobytes()


def test_an_offset_writes_in_place(device, raw):
    mf.write(raw, b"0123456789", offset=2)
    mf.write(raw, mf.to_device(b"ab"), offset=4)
    mf.write(raw, b"Z", offset=0)
    assert raw.read_bytes() == b"Z\x0001ab456789"


@pytest.mark.parametrize(("offset", "nbytes"), [(11, None), (0, 11), (10, 1), (2**70, 1), (1, 2**70)])
def test_a_range_past_the_end_is_refused(device, raw, offset, nbytes):
    raw.write_bytes(bytes(10))
    with pytest.raises(mf.FormatError, match=r"raw bytes é is cut short.*has 10"):
        mf.read(raw, offset=offset, nbytes=nbytes)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda raw: mf.read(raw, offset=-1), "negative"),
        (lambda raw: mf.read(raw, nbytes=2, out=bytearray(3)), "out= has 3"),
        (lambda raw: mf.read(raw, out=bytes(3)), "read-only"),
        (lambda raw: mf.read(raw, out=[1]), "one array"),
        (lambda raw: mf.read(raw, out=bytearray(3), framework="torch"), "cannot go with"),
        (lambda raw: mf.read(raw, progress="yes"), "progress must be"),
        (lambda raw: mf.write(raw, "text"), "one array"),
        (lambda raw: mf.write(raw, b"x", offset="5%"), "no offset"),
        (lambda raw: mf.write(raw, b"x", offset=0, wait=False), "whole files"),
    ],
)
def test_bad_arguments_change_nothing(cpu, raw, call, cause):
    raw.write_bytes(b"kept")
    with pytest.raises((TypeError, ValueError), match=cause):
        call(raw)
    assert raw.read_bytes() == b"kept"


def test_only_regular_files_are_used(cpu, raw, tmp_path):
    os.mkfifo(raw)
    for call in (mf.read, lambda path: mf.write(path, b"x"), lambda path: mf.write(path, b"x", offset=0)):
        for path in (raw, tmp_path, tmp_path / "no folder" / "file"):
            with pytest.raises(OSError, match=path.name):
                call(path)
    assert raw.is_fifo()


def test_a_write_comes_after_the_work_on_its_stream(device, stream, raw):
    array, data = mf.zeros(MiB, np.uint8, stream=stream), noise(MiB)
    with paused(stream):
        mf.copy(array, data, stream=stream)
        writer = threading.Thread(target=mf.write, args=(raw, array))
        writer.start()
        writer.join(0.05)
        assert not raw.exists()
    writer.join()
    assert raw.read_bytes() == data.tobytes()


def test_a_cold_file_bypasses_the_cache_until_it_is_wanted_again(device, raw):
    data = noise(70 * MiB + 7)
    mf.write(raw, data)

    def bypasses():
        file = sources.LocalFile(str(raw))
        file.expect(file.size, 0, file.size)
        return file.handle.direct_descriptor >= 0

    assert not bypasses()
    evict(raw)
    if not bypasses():
        pytest.skip("this file system has no direct I/O, or does not tell what is cached")
    eventually(lambda: not bypasses())
    evict(raw)
    assert_same(mf.to_host(mf.read(raw, offset=4099)), data[4099:])


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("framework", [None, "numpy"])
def test_a_file_that_shrinks_during_the_read(device, raw, cold, framework):
    mf.write(raw, noise(70 * MiB))
    if cold:
        evict(raw)
    with pytest.raises(mf.FormatError, match="raw bytes é ends before"):
        mf.read(raw, framework=framework, progress=lambda *_: os.truncate(raw, 30 * MiB + 5))


def test_host_memory_does_not_grow_with_the_file(device, npy):
    np.lib.format.open_memmap(str(npy), "w+", np.uint8, (400 * MiB,))
    probe = MEMORY_PROBE.replace("sys.argv[1]", repr(str(npy))).replace("sys.argv[2]", repr(device.name))
    assert int(run_python(probe)) < 256 * MiB
