"""Timing an allocator on scripts that replace live blocks."""

from collections.abc import Callable

import numpy as np

from memferry.cli.bench.measure import Contender, race
from memferry.sizes import KiB

STEPS = 20_000
LIVE_BLOCKS = 500

# Which slot to replace, and with how many bytes.
Script = list[tuple[int, int]]
Player = Callable[[Script], None]


def scripts(largest_bytes: int) -> dict[str, Script]:
    """One size again and again; and live blocks, log-uniform from 256 B to 16 MiB, replaced at random."""
    random = np.random.default_rng(0)
    sizes = np.exp2(random.uniform(8, np.log2(max(largest_bytes // 64, 512)), STEPS)).astype(int)
    return {
        "same size": [(0, 4 * KiB)] * STEPS,
        "random churn": list(
            zip(random.integers(0, LIVE_BLOCKS, STEPS).tolist(), sizes.tolist(), strict=True)
        ),
    }


def dropping(allocate: Callable[[int], object]) -> Player:
    """For allocators whose blocks are freed with their Python object."""
    live: list[object] = [None] * LIVE_BLOCKS

    def play(script: Script) -> None:
        for slot, nbytes in script:
            live[slot] = None
            live[slot] = allocate(nbytes)

    return play


def seconds_per_step(players: dict[str, Player], script: Script, rounds: int = 0) -> dict[str, float]:
    return race(
        {name: Contender(play, lambda: script, repeats=len(script)) for name, play in players.items()}, rounds
    )
