"""What a pool reserves beyond what a training uses, beside PyTorch's allocator."""

from collections.abc import Iterator
from typing import Any

import memferry as mf
from memferry.cli.bench import trainings
from memferry.cli.bench.measure import Row, require_equal
from memferry.memory.recipes import parse
from memferry.sizes import format_size
from memferry.traces.replay import play


def waste(torch: Any, device: mf.Device) -> Iterator[Row]:
    for name in trainings.TRAININGS:
        recording = trainings.record(torch, name)
        used_bytes = recording.peak_used_bytes
        for label, pool in (
            ("Pool", mf.Pool(mf.DriverPool(device))),
            ("default pool", parse("device", "pool").build(device)),
        ):
            if not play(recording.script, pool).completed:
                raise mf.OutOfMemory(f"the {name} training's allocations do not fit")
            stats = pool.stats()
            require_equal(stats.peak_bytes, used_bytes)
            pool.trim()
            case = f"Waste, {label}, {name} training that uses {format_size(used_bytes)}"
            theirs = recording.peak_reserved_bytes - used_bytes
            yield Row(case, "B", stats.peak_reserved_bytes - used_bytes, "PyTorch", theirs, 2)
