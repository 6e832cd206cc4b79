import os

import pytest

from memferry.system import limits


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 CPUs, and control group files as a test writes them."""

    def describe(groups="", files=(), allowed=64, ranks=1):
        (tmp_path / "cgroup").write_text(groups)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(limits, "PROCESS_GROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(limits, "GROUP_ROOT", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))

    return describe


def test_the_tightest_ancestor_limits_memory(machine):
    machine("0::/pod/box\n", {"pod/memory.max": "1000\n", "pod/box/memory.max": "max\n"})
    assert limits.memory_bytes() == 1000


def test_version_one_groups(machine):
    files = {
        "memory/memory.limit_in_bytes": "2000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    machine("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n", files)
    assert (limits.memory_bytes(), limits.cpu_share()) == (2000, 3)


@pytest.mark.parametrize(
    ("quota", "allowed", "ranks", "share", "lanes"),
    [
        ("max", 64, 1, 64, 12),
        ("max", 64, 8, 8, 6),
        ("max", 8, 8, 8, 6),
        ("800000", 64, 2, 4, 2),
        ("max", 1, 1, 1, 1),
    ],
)
def test_cpus_are_shared_among_ranks(machine, quota, allowed, ranks, share, lanes):
    machine("0::/\n", {"cpu.max": f"{quota} 100000\n"}, allowed, ranks)
    assert (limits.cpu_share(), limits.lane_count()) == (share, lanes)


def test_the_page_cache_counts_as_available(machine):
    files = {
        "memory.max": "1000\n",
        "memory.current": "900\n",
        "memory.stat": "anon 300\ninactive_file 600\n",
    }
    machine("0::/\n", files)
    assert limits._available_bytes.__wrapped__(0) == 700
