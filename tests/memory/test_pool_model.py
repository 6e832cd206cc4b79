"""Random use of a pool, against a model that knows which pauses each freed byte is still behind."""

from contextlib import ExitStack

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import KiB, MiB, assert_same, noise

import memferry as mf
from memferry.testing import paused

CAP_BYTES = 6 * MiB
sizes = st.one_of(st.integers(1, 2 * KiB), st.integers(1, 3 * MiB))
lanes = st.integers(0, 2)


def overlap(first, second):
    return first[0] < second[1] and second[0] < first[1]


def extent(buffer):
    return buffer.ptr, buffer.ptr + buffer.nbytes


class Bookkeeping(RuleBasedStateMachine):
    """No overlap, no lost byte, and no refusal while a gap is large enough."""

    def __init__(self, upstream, device):
        super().__init__()
        self.pool = mf.Pool(upstream, max_bytes=CAP_BYTES, max_idle_bytes=4 * MiB)
        self.streams = [device.stream() for _ in range(3)]
        self.live = []

    @rule(nbytes=sizes, lane=lanes)
    def allocate(self, nbytes, lane):
        try:
            buffer = self.pool.allocate(nbytes, self.streams[lane])
        except mf.OutOfMemory:
            stats = self.pool.stats()
            assert max(stats.largest_gap_bytes, CAP_BYTES - stats.reserved_bytes) < nbytes
            return
        assert not any(overlap(extent(buffer), extent(other)) for other, _ in self.live)
        stamp = noise(nbytes, seed=self.pool.stats().total_buffers)
        mf.copy(buffer, stamp).wait()
        self.live.append((buffer, stamp))

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def free(self, index):
        buffer, stamp = self.live.pop(index % len(self.live))
        assert_same(mf.to_host(buffer), stamp)
        buffer.close()

    @rule()
    def trim(self):
        before = self.pool.stats().reserved_bytes
        assert self.pool.trim() == before - self.pool.stats().reserved_bytes

    @invariant()
    def adds_up(self):
        self.pool.audit()
        stats = self.pool.stats()
        assert stats.used_bytes == sum(buffer.nbytes for buffer, _ in self.live)
        assert stats.reserved_bytes == self.pool.upstream.stats().used_bytes <= CAP_BYTES

    def teardown(self):
        while self.live:
            self.free(0)
        self.pool.trim()
        assert self.pool.stats().reserved_bytes == 0


class Ordering(RuleBasedStateMachine):
    """A stream that gets bytes which were freed behind a pause cannot run before that pause ends."""

    def __init__(self, device):
        super().__init__()
        self.pool = mf.Pool(mf.DeviceMemory(device), max_bytes=CAP_BYTES, initial_bytes=CAP_BYTES)
        self.anchor = self.pool.allocate(1)  # keeps the one slab, so that addresses mean the same throughout
        self.streams = [device.stream() for _ in range(3)]
        self.pauses = {}
        self.behind = [set() for _ in self.streams]
        self.live, self.freed = [], []

    @rule(lane=lanes)
    def pause_or_resume(self, lane):
        if lane in self.pauses:
            self.pauses.pop(lane).close()
        else:
            self.pauses[lane] = ExitStack()
            self.pauses[lane].enter_context(paused(self.streams[lane]))
            self.behind[lane].add(self.pauses[lane])

    @rule(nbytes=sizes, lane=lanes)
    def allocate(self, nbytes, lane):
        try:
            buffer = self.pool.allocate(nbytes, self.streams[lane])
        except mf.OutOfMemory:
            return
        for earlier, pauses in self.freed:
            if overlap(earlier, extent(buffer)):
                self.behind[lane] |= pauses
        self.live.append((buffer, {lane}))

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99), lane=lanes)
    def use_on(self, index, lane):
        buffer, users = self.live[index % len(self.live)]
        buffer.record_stream(self.streams[lane])
        users.add(lane)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def free(self, index):
        buffer, users = self.live.pop(index % len(self.live))
        self.freed.append((extent(buffer), set().union(*(self.behind[lane] for lane in users))))
        buffer.close()

    @invariant()
    def streams_wait_where_they_must(self):
        self.pool.audit()
        for stream, pauses in zip(self.streams, self.behind, strict=True):
            if pauses & set(self.pauses.values()):
                assert not stream.done()

    def teardown(self):
        for pause in self.pauses.values():
            pause.close()
        # Left to the garbage collector, the driver's free would wait for the next example's pauses.
        self.pool = self.anchor = self.live = None


@pytest.mark.parametrize("upstream", [mf.DriverPool, mf.PinnedMemory, lambda device: mf.HostMemory()])
def test_bookkeeping(device, upstream):
    run_state_machine_as_test(
        lambda: Bookkeeping(upstream(device), device),
        settings=settings(max_examples=20, stateful_step_count=40),
    )


def test_ordering(device):
    run_state_machine_as_test(
        lambda: Ordering(device), settings=settings(max_examples=60, stateful_step_count=50)
    )
