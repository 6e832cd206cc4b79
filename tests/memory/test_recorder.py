import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MiB, eventually, noise, run_python

import memferry as mf
from memferry.memory.trace_format import ALLOCATE, FAILURE, FREE, RESERVED
from memferry.traces.reading import read_trace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.trace"


def host_pool(**limits):
    return mf.Pool(mf.HostMemory(), **limits)


def sizes_in(path):
    return {
        history.resource: history.records["nbytes"][history.records["action"] == ALLOCATE].tolist()
        for history in read_trace(path).histories
    }


def test_a_record_says_who_what_where_and_when(device, stream, path):
    with mf.Recorder(mf.Pool(mf.DriverPool(device)), path) as recorder:
        with recorder.allocate(1000, stream) as buffer:
            line, address = sys._getframe().f_lineno - 1, buffer.ptr
        stream.synchronize()
        recorder.trim()
    (history,) = read_trace(path).histories
    taken, given, trimmed = history.records
    assert history.resource == f"{device} device"
    assert history.records["action"].tolist() == [ALLOCATE, FREE, RESERVED]
    assert history.holders[taken["holder"]].startswith(f"{__file__}:{line} in test_a_record")
    for record in (taken, given):
        assert record[["thread", "stream", "nbytes"]].item() == (threading.get_native_id(), stream.id, 1000)
        assert record["slab_address"] <= record["address"] == address
        assert record["slab_bytes"] == record["reserved_bytes"] == 2 * MiB
    assert taken["time_ns"] <= given["time_ns"]
    assert trimmed["reserved_bytes"] == 0


def test_a_failure_is_written_at_once(path):
    recorder = mf.Recorder(host_pool(max_bytes=MiB), path)
    with pytest.raises(mf.OutOfMemory):
        recorder.allocate(2 * MiB)
    last = read_trace(path).histories[0].records[-1]
    assert (last["action"], last["nbytes"]) == (FAILURE, 2 * MiB)


def test_recorders_share_a_file_until_the_last_one_closes(path):
    with mf.Recorder(host_pool(), path) as first:
        with mf.Recorder(host_pool(), os.path.relpath(path)) as second:
            second.allocate(2)
        second.allocate(3)
        first.allocate(1)
    assert sizes_in(path) == {"host": [1], "host #2": [2]}
    with mf.Recorder(host_pool(), path) as later:
        later.allocate(4)
    assert sizes_in(path) == {"host": [4]}


def test_threads_leave_a_consistent_trace(path):
    def churn(_):
        for nbytes in range(1, 1000):
            recorder.allocate(nbytes)

    with mf.Recorder(host_pool(), path) as recorder, ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    (history,) = read_trace(path).histories
    assert (history.event_count, history.used_bytes[-1], history.notes()) == (8 * 999, 0, [])


def test_a_killed_process_leaves_its_trace(path):
    code = f"import memferry as mf; kept = mf.Recorder(mf.HostMemory(), {str(path)!r}).allocate(7); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        eventually(lambda: path.exists() and path.stat().st_size and sizes_in(path))
        process.send_signal(signal.SIGKILL)
    assert sizes_in(path) == {"host": [7]}


def test_another_process_gets_a_file_of_its_own(path):
    with mf.Recorder(host_pool(), path) as recorder:
        recorder.allocate(1)
        code = (
            "import os, memferry as mf; kept = mf.get_resource(kind='host').allocate(2); print(os.getpid())"
        )
        process = run_python(code, MEMFERRY_TRACE=str(path))
    assert sizes_in(path) == {"host": [1]}
    assert sizes_in(path.with_name(f"run.{process}.trace")) == {"host": [2]}


def test_a_program_that_never_allocates_leaves_the_old_trace(path):
    run_python("import memferry as mf; mf.get_resource(kind='host').allocate(1)", MEMFERRY_TRACE=str(path))
    run_python("import memferry as mf; mf.get_resource(kind='host')", MEMFERRY_TRACE=str(path))
    assert sizes_in(path) == {"host": [1]}


def test_a_forked_child_leaves_the_parents_file_alone(path):
    code = """
        import os, sys, memferry as mf
        inherited = mf.get_resource(kind="host")
        inherited.allocate(1)
        if not (child := os.fork()):
            inherited.allocate(2)
            mf.get_resource("cpu").allocate(3)
            sys.exit()
        os.wait()
        inherited.allocate(4)
        print(child)
    """
    child = run_python(code, MEMFERRY_TRACE=str(path))
    assert sizes_in(path) == {"host": [1, 4]}
    assert sizes_in(path.with_name(f"run.{child}.trace")) == {"cpu:0 device": [3]}


@pytest.mark.parametrize("room_bytes", [0, 10_000])
def test_a_full_disk_stops_the_recording_and_nothing_else(path, room_bytes):
    code = f"""
        import logging, resource, sys, memferry as mf
        logging.basicConfig(stream=sys.stdout)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room_bytes}, {room_bytes}))
        for _ in range(5000):
            mf.get_resource(kind="host").allocate(1)
    """
    assert run_python(code, MEMFERRY_TRACE=str(path)).count("has stopped: File too large") == 1
    assert not room_bytes or read_trace(path).truncated


def test_configure_records_the_default_resources(cpu, path):
    mf.configure(trace=path)
    try:
        array = mf.to_device(noise(5000))
        mf.pinned_empty(6000, np.uint8)
        mf.configure(host_pool=None)
        mf.get_resource(kind="host").allocate(7000)
    finally:
        mf.configure(trace=None)
    sizes = sizes_in(path)
    assert (sizes["cpu:0 device"], sizes["cpu:0 pinned"][-1], sizes["host"]) == ([array.nbytes], 6000, [7000])
    assert not isinstance(mf.get_resource(), mf.Recorder)


def test_a_bad_path_changes_nothing(cpu, tmp_path):
    before = mf.get_resource()
    with pytest.raises(FileNotFoundError):
        mf.configure(trace=tmp_path / "missing" / "run.trace")
    assert mf.get_resource() is before
