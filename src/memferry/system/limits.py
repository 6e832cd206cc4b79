"""How many CPUs and how much memory this process may really use."""

import functools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from memferry.settings import count_setting

PROCESS_GROUPS = Path("/proc/self/cgroup")
GROUP_ROOT = Path("/sys/fs/cgroup")

# Fast cores fill a PCIe 5 link with 6 lanes and busy ones with 12. More would hold too much of the ring in
# their own caches, which slows the link.
_MOST_LANES = 12
_RANK_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def local_ranks() -> int:
    """The processes of this job that share the machine, as its launcher reports them."""
    counts = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return max(1, next((int(count) for count in counts if count.isdecimal()), 1))


def memory_bytes() -> int:
    """The machine's memory, or the tightest limit of a control group that holds this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def available_bytes() -> int:
    """What the process could still take, as of at most a twentieth of a second ago."""
    return _available_bytes(int(time.monotonic() * 20))


@functools.lru_cache(maxsize=1)
def _available_bytes(moment: int) -> int:
    room = [kibibytes * 1024 for kibibytes in _field(Path("/proc/meminfo"), "MemAvailable:")]
    for group in _groups("memory"):
        for limit, usage, cache in (
            ("max", "current", "inactive_file"),
            ("limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
        ):
            if allowed := _numbers(group / f"memory.{limit}"):
                used_bytes = sum(_numbers(group / f"memory.{usage}")) - sum(
                    _field(group / "memory.stat", cache)
                )
                room.append(allowed[0] - used_bytes)
    return max(0, min(room) if room else memory_bytes())


def cpu_share() -> int:
    """This rank's share of the CPUs, by affinity and by control group quota."""
    shared = [os.cpu_count() or 1]
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max")
        quota = quota or _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(quota) == 2:
            shared.append(math.ceil(quota[0] / quota[1]))
    allowed = len(os.sched_getaffinity(0))
    ranks = local_ranks()
    # A launcher that binds each rank to its own CPUs has already divided them.
    if allowed * ranks > shared[0]:
        shared.append(allowed)
    return max(1, min(allowed, min(shared) // ranks))


def lane_count() -> int:
    """The copy threads to run. The caller copies too, and one CPU is left for the thread that trains."""
    return count_setting("threads") or max(1, min(_MOST_LANES, cpu_share() - 2))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, for cgroup v1 and v2."""
    for line in _read(PROCESS_GROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (GROUP_ROOT / controllers / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The limits in a control group file; "max" and -1 mean that there is none."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _field(path: Path, name: str) -> list[int]:
    return [int(words[1]) for line in _read(path).splitlines() if (words := line.split())[0] == name]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
