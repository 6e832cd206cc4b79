import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from memferry.loader.mixing import hash_strings, key_of, mix, permuted_into, spread_order
from memferry.loader.plan import Plan


@settings(max_examples=300)
@given(
    groups=st.lists(st.integers(1, 60), min_size=1, max_size=12),
    batch_size=st.integers(2, 40),
    world_size=st.integers(1, 6),
    window_rows=st.integers(1, 200),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
)
def test_ranks_share_out_every_row_in_equally_many_batches(
    groups, batch_size, world_size, window_rows, drop_last, shuffle
):
    assume(sum(groups) >= world_size)
    plan = Plan(np.array(groups), batch_size, world_size, drop_last, shuffle, 5)
    reads, delivered = [np.zeros(rows, int) for rows in groups], 0
    for rank in range(world_size):
        share, position = plan.share(rank), 0
        sizes = share.batch_sizes(0, share.end) if plan.batch_count else []
        assert len(sizes) == plan.batch_count
        assert all(0 < size <= batch_size for size in sizes)
        assert set(sizes if drop_last else sizes[:-2]) <= {batch_size}
        assert [share.start_of(batch) for batch in range(len(sizes) + 1)] == np.cumsum([0, *sizes]).tolist()
        for window in plan.windows(share, 3, 0, window_rows):
            assert position == window.start < window.stop <= position + window_rows
            assert len({piece.group for piece in window.pieces}) == len(window.pieces)
            position = window.stop
            for piece in window.pieces:
                reads[piece.group] += piece.mask(groups[piece.group])
        assert position >= share.end
        delivered += share.end
    assert set(np.concatenate(reads)) <= ({0, 1} if drop_last else {1})
    assert delivered == sum(groups) - (sum(groups) % (batch_size * world_size) if drop_last else 0)


def test_windows_are_of_about_one_size():
    plan = Plan(np.full(13, 100), 10, 1, False, True, 0)
    assert sorted(len(window.pieces) for window in plan.windows(plan.share(0), 0, 0, 400)) == [3, 3, 3, 4]


def test_batches_of_one_row_cannot_always_be_shared_out():
    with pytest.raises(ValueError, match="drop_last"):
        Plan(np.array([5]), 1, 2, False, False, 0)
    assert Plan(np.array([5]), 1, 2, True, False, 0).batch_count == 2


@pytest.mark.parametrize("count", [1, 2, 37, 64, 1000])
def test_any_stretch_of_the_order_is_drawn_from_all_of_the_range(count):
    for key in range(20):
        order = spread_order(count, key_of(key))
        assert sorted(order) == list(range(count))
        in_first_half = np.convolve(order < count / 2, np.ones(16), "valid")
        assert count < 16 or 5 <= in_first_half.min() <= in_first_half.max() <= 11


def test_the_shuffle_favours_no_place():
    firsts = np.sum([permuted_into(10, key_of(key), 0, 1) for key in range(5000)], axis=0)
    assert ((firsts - 500) ** 2 / 500).sum() < 27.9  # chi-squared with 9 degrees, at 0.1%


def test_the_hashes_are_the_published_ones():
    assert mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    hashes = hash_strings(np.array([0, 0, 1, 7]), np.frombuffer(b"afoobar", np.uint8))
    fnv_1a = [0xCBF29CE484222325, 0xAF63DC4C8601EC8C, 0x85944171F73967E8]
    assert hashes.tolist() == list(map(mix, fnv_1a))
