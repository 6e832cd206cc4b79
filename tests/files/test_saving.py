"""A save lands whole or not at all, also in the background."""

import asyncio
import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import MiB, assert_same, noise, run_python

import memferry as mf
from memferry.files import background


@pytest.fixture(params=["unnamed", "named"])
def temporary_files(request, monkeypatch):
    if request.param == "named":  # as on NFS
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)


@pytest.fixture
def slow_disk(monkeypatch):
    """The first flush waits until this event is set."""
    released, fsync, first = threading.Event(), os.fsync, iter([True])

    def held(descriptor):
        assert not next(first, False) or released.wait(20)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", held)
    yield released
    released.set()


@pytest.mark.usefixtures("temporary_files")
@pytest.mark.parametrize("reserves", [True, False])
@pytest.mark.parametrize("on_device", [True, False])
def test_a_full_disk_leaves_the_old_file_and_no_litter(device, path, monkeypatch, reserves, on_device):
    mf.save(path, {"old": np.ones(1)})
    old, data = path.read_bytes(), noise(65 * MiB)
    data = mf.to_device(data) if on_device else data
    if not reserves:
        monkeypatch.setattr("memferry.files.layout.Layout.nbytes", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9 * MiB + 5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*final"):
            mf.save(path, {"new": data})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)


@pytest.mark.usefixtures("temporary_files")
@pytest.mark.parametrize("step", ["fsync", "rename"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), KeyboardInterrupt()])
def test_a_late_failure_leaves_the_old_file_and_no_litter(cpu, path, monkeypatch, step, error):
    def fail(*arguments, **options):
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        mf.write(path, b"new")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_the_bytes_are_flushed_before_the_name_and_the_name_after(cpu, path, monkeypatch):
    flushes = []
    monkeypatch.setattr(
        os, "fsync", lambda at: flushes.append((stat.S_ISDIR(os.fstat(at).st_mode), path.exists()))
    )
    mf.write(path, b"new")
    assert flushes == [(False, False), (True, True)]


def test_a_kill_leaves_the_old_file(path):
    path.write_bytes(b"old")
    code = "import os, sys, memferry; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    code += "memferry.write(sys.argv[1], b'new')"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


@pytest.mark.usefixtures("temporary_files")
def test_a_relative_path_through_a_linked_folder(cpu, tmp_path, monkeypatch):
    (tmp_path / "runs/7").mkdir(parents=True)
    (tmp_path / "latest").symlink_to("runs/7")
    monkeypatch.chdir(tmp_path)
    for name in ("here", "latest/inside", "latest/../beside"):
        mf.write(name, b"1")
    assert [(tmp_path / name).read_bytes() for name in ("here", "runs/7/inside", "runs/beside")] == [b"1"] * 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_the_owner_is_kept(cpu, path):
    path.touch()
    os.chown(path, 1234, 5678)
    mf.write(path, b"1")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_modes_and_links_are_kept(cpu, tmp_path):
    target, link, plain = tmp_path / ("n" * 255), tmp_path / "latest", tmp_path / "plain"
    plain.touch()
    mf.write(target, b"first")
    assert target.stat().st_mode == plain.stat().st_mode
    target.chmod(0o640)
    link.symlink_to(target)
    mf.write(link, b"second")
    assert (link.is_symlink(), target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (
        True,
        b"second",
        0o640,
    )


def test_background_saves_take_snapshots_and_land_in_order(device, path, slow_disk, monkeypatch):
    array, host, steps, transfers = mf.zeros(5 * MiB, np.uint8), np.zeros(3), [], []
    monkeypatch.chdir(path.parent)
    for step, name in enumerate([path, path.name, f"./{path.name}"]):
        mf.copy(array, noise(5 * MiB, seed=step)).wait()
        steps.append(step)
        transfers.append(mf.save(name, {"array": array, "host": host, "steps": steps}, wait=False))
    mf.copy(array, noise(5 * MiB, seed=9)).wait()
    host += 1
    steps.clear()
    monkeypatch.chdir("/")
    assert not any(transfer.done() for transfer in transfers)
    assert isinstance(transfers[0], mf.Transfer)
    slow_disk.set()
    loaded = mf.to_host(mf.load(path))
    assert all(transfer.done() for transfer in transfers)
    assert (loaded["steps"], loaded["host"].any()) == ([0, 1, 2], False)
    assert_same(loaded["array"], noise(5 * MiB, seed=2))


@pytest.mark.parametrize("memory_is_short", [True, False])
def test_a_later_save_waits_when_it_must(cpu, path, npy, slow_disk, monkeypatch, memory_is_short):
    first = mf.write(path, b"first", wait=False)
    threading.Timer(0.05, slow_disk.set).start()
    if memory_is_short:
        monkeypatch.setattr(background, "available_bytes", lambda: 0)
        mf.write(npy, b"other", wait=False).wait()
    else:
        mf.write(path, b"second")
    assert (first.done(), path.read_bytes()) == (True, b"first" if memory_is_short else b"second")


def test_a_background_save_can_be_awaited_and_outlives_a_cancelled_wait(cpu, path, slow_disk):
    async def main():
        transfer = mf.write(path, b"new", wait=False)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, 0.01)
        slow_disk.set()
        await transfer

    asyncio.run(main())
    assert path.read_bytes() == b"new"


def test_a_background_failure_is_raised_and_frees_the_snapshot(device, tmp_path):
    transfer = mf.save(tmp_path / "absent" / "a.npy", mf.zeros(MiB, np.uint8), wait=False)
    with pytest.raises(FileNotFoundError, match=r"absent/a\.npy"):
        transfer.result()
    assert transfer.done()
    assert mf.get_resource(kind="host").stats().used_bytes == 0


def test_at_exit_saves_finish_and_failures_are_printed(tmp_path):
    printed = run_python(f"""
        import atexit, os, sys, time, memferry as mf
        sys.stderr = sys.stdout
        os.chdir({str(tmp_path)!r})
        os.fsync = lambda _: time.sleep(0.1)
        atexit.register(mf.write, "last", b"last", wait=False)
        mf.write("first", b"first", wait=False)
        mf.write("absent/lost", b"lost", wait=False)
        if not os.fork():
            mf.write("first", b"child", offset=9)  # it has no saves to wait for
            os._exit(0)
        os.wait()
    """)
    assert "saving absent/lost failed" in printed
    assert [(tmp_path / name).read_bytes()[:5] for name in ("first", "last")] == [b"first", b"last"]


def test_a_folder_is_read_after_the_saves_into_it(cpu, tmp_path, slow_disk):
    mf.save(tmp_path / "model.safetensors", {"new": np.ones(1)}, wait=False)
    threading.Timer(0.05, slow_disk.set).start()
    assert list(mf.load(tmp_path)) == ["new"]


def test_a_path_that_ends_in_a_slash_is_no_file(cpu, path):
    path.write_bytes(b"old")
    with pytest.raises(IsADirectoryError):
        mf.write(f"{path}/", b"new")
    assert path.read_bytes() == b"old"


def test_a_child_is_told_that_it_cannot_wait_for_its_parents_save(path):
    printed = run_python(f"""
        import os, signal, threading, memferry as mf
        released = threading.Event()
        os.fsync = lambda _: released.wait()
        transfer = mf.write({str(path)!r}, b"new", wait=False)
        if not os.fork():
            signal.alarm(10)
            try:
                transfer.wait()
            except mf.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        released.set()
    """)
    assert ("parent process" in printed, path.read_bytes()) == (True, b"new")
