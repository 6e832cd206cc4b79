"""What a loader saves, and whether another can carry on from it."""

import hashlib
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from memferry.loader.checks import whole_number
from memferry.loader.plan import Plan
from memferry.loader.reading import Survivors

VERSION = 1
_COUNTS = {"epoch": 0, "batches": 0, "window_rows": 1}  # with the least that each may be


def identity_of(survivors: list[Survivors], plan: Plan) -> dict[str, Any]:
    """All that decides the order of the rows, but for the epoch and the size of the windows."""
    return {
        "version": VERSION,
        "dataset": _fingerprint(survivors),
        "batch_size": plan.batch_size,
        "world_size": plan.world_size,
        "drop_last": plan.drop_last,
        "shuffle": plan.shuffle,
        "seed": plan.seed,
    }


def counts_in(state: Any, identity: dict[str, Any], batch_count: int) -> list[int]:
    """The epoch, the batches that were delivered in it, and the rows in a window."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not what a Loader's state_dict() returns: it has no version")
    if state["version"] != VERSION:
        raise ValueError(f"the state has version {state['version']!r}, and this memferry reads {VERSION}")
    if missing := [name for name in (*identity, *_COUNTS) if name not in state]:
        raise ValueError(f"the state lacks {missing}")
    for name, own in identity.items():
        if state[name] != own and name == "dataset":
            raise ValueError(
                "the state was saved with another data set: its files or its filters have changed"
            )
        if state[name] != own:
            raise ValueError(f"the state was saved with {name}={state[name]!r}, and this loader has {own!r}")
    counts = [whole_number(f"the state's {name}", state[name], least) for name, least in _COUNTS.items()]
    if counts[1] > batch_count:
        raise ValueError(f"the state counts {counts[1]:,} batches, and an epoch has {batch_count:,}")
    return counts


def _fingerprint(survivors: list[Survivors]) -> str:
    """Paths and dates are left out, so that a copy on another machine is the same data set.

    A footer holds the sizes and the statistics of all chunks, which tell most files of one size apart.
    """
    digest = hashlib.sha256()
    for file, own in groupby(survivors, lambda each: each.group.file):
        partition = {name: str(value) for name, value in file.partition.items()}
        rows = [(each.group.index, each.rows, each.crc) for each in own]
        digest.update(f"{file.nbytes}:{file.footer_crc}:{partition}:{rows};".encode())
    return digest.hexdigest()[:32]
