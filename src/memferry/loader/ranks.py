"""This process's place in a distributed job."""

import os
import sys
from typing import Any

from memferry.backends import discovery
from memferry.backends.device import Device
from memferry.loader.checks import whole_number
from memferry.settings import setting


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, else as `torch.distributed` has them, else as torchrun's variables do."""
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found_rank, found_size = _launched_as()
        if rank is None and world_size not in (None, found_size):
            raise ValueError(f"world_size={world_size!r} needs rank= too, as this job has {found_size}")
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
    return rank, world_size


def find_device(device: Any) -> Device:
    """As given or configured, else the local rank's. A launcher may show each process only its own."""
    local_rank = _variable("LOCAL_RANK")
    if device is not None or local_rank is None or setting("default_device") is not None:
        return discovery.device(device)
    choices = discovery.cuda_survey()[0] or discovery.devices()
    return choices[local_rank % len(choices)]


def _launched_as() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE") or 1
    if rank is None and world_size > 1:
        raise ValueError("WORLD_SIZE is set but RANK is not; start the process group first, or pass rank=")
    return rank or 0, world_size


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.removeprefix("-").isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text.isdecimal() else None  # some launchers write -1 for none
