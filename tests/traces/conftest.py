import pytest
from support import MiB

import memferry as mf
from memferry.traces.replay import VirtualMemory

LOG = """\
Thread,Time,Action,Pointer,Size,Stream
71,23:59:59.000001,free,0x7f0000800000,512,0
71,23:59:59.250000,allocate,0x7f0000000000,1048576,0
72,23:59:59.500000,allocate,0x7f0000200000,3145728,0x55d0c0ffee00
71,23:59:59.750000,allocate,(nil),0,0
71,00:00:00.000001,free,0x7f0000000000,1048576,0
71,00:00:00.500000,allocate,0x7f0000000000,1024,0x2
72,00:00:01.000001,allocate failure,(nil),8589934592,0x55d0c0ffee00
"""


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "rmm.csv"
    path.write_text(LOG)
    return path


@pytest.fixture
def fragmented(tmp_path):
    """A pool of 16 MiB with every other MiB free, a request for 2 MiB that fails, and a second resource."""
    path = tmp_path / "fragmented.trace"
    pool = mf.Pool(VirtualMemory(), initial_bytes=16 * MiB, max_bytes=16 * MiB)
    with mf.Recorder(pool, path) as recorder, mf.Recorder(mf.HostMemory(), path) as host:
        host.allocate(100)
        code = compile(
            "[recorder.allocate(MiB) for _ in range(16)]", "<script>$\\oops{$[/b]\x1b模.py", "eval"
        )
        kept = eval(code, {"recorder": recorder, "MiB": MiB})[::2]
        with pytest.raises(mf.OutOfMemory):
            recorder.allocate(2 * MiB)
        kept.clear()
    return path
