import array
import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from support import assert_same, noise

import memferry as mf

Pair = namedtuple("Pair", "left right")
LEAF = noise(5, np.int16)


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: object
    name: str
    size: int = dataclasses.field(init=False, default=3)


class Encoding(UserDict):
    """Like a tokenizer's output: a mapping that is no dict, with more state than its items."""

    def __init__(self, data, offsets):
        super().__init__(data)
        self.offsets = offsets


@pytest.mark.parametrize(
    ("tree", "pick"),
    [
        ([1, LEAF], lambda tree: tree[1]),
        ((LEAF, None), lambda tree: tree[0]),
        ({3: {"a": [LEAF]}}, lambda tree: tree[3]["a"][0]),
        (Pair("x", LEAF), lambda tree: tree.right),
        (Sample(LEAF, "cat"), lambda tree: tree.image),
        (Encoding({"ids": LEAF}, [1]), lambda tree: tree["ids"]),
        (defaultdict(list, a=LEAF), lambda tree: tree["a"]),
        (OrderedDict(b=1, a=LEAF), lambda tree: tree["a"]),
        (deque([LEAF], 4), lambda tree: tree[0]),
        (types.MappingProxyType({"a": LEAF}), lambda tree: tree["a"]),
    ],
)
def test_a_tree_keeps_its_types(device, tree, pick):
    moved = mf.to_device(tree)
    back = mf.to_host(moved)
    assert type(moved) is type(back) is type(tree)
    assert isinstance(pick(moved), mf.Array)
    assert pick(tree) is LEAF
    assert repr(back) == repr(tree)
    assert getattr(back, "offsets", None) == getattr(tree, "offsets", None)


def test_other_leaves_are_kept_as_they_are(device):
    others = ["text", b"id", 1.5, np.float32(2), None, range(3), object(), [1, 2], np.float32]
    moved = mf.to_device([*others, LEAF])
    assert all(after is before for after, before in zip(moved, others, strict=False))
    assert mf.to_device({}) == {}


def test_each_leaf_keeps_its_framework(device):
    moved = mf.to_device([torch.ones(2), LEAF, bytearray(b"ab"), array.array("i", [7])])
    assert [type(leaf) for leaf in moved] == [torch.Tensor, mf.Array, mf.Array, mf.Array]
    assert [leaf.tolist() for leaf in mf.to_host(moved)] == [[1, 1], LEAF.tolist(), [97, 98], [7]]


def test_a_state_dict_loads_again(device):
    model = torch.nn.BatchNorm1d(3)
    state = mf.to_host(mf.to_device(model.state_dict()))
    assert state._metadata == model.state_dict()._metadata
    model.load_state_dict(state)


@pytest.mark.parametrize("framework", [None, "torch"])
@pytest.mark.parametrize("longest", [40, 30_000])
def test_many_arrays_travel_together_among_live_neighbours(device, framework, longest):
    lengths = np.random.default_rng(0).integers(0, longest, 700)
    neighbours = mf.to_device([noise(length, seed=1) for length in lengths], framework=framework)[::3]
    arrays = [noise(length, ("u1", ">i2", "i8")[length % 3], seed=length) for length in lengths]
    moved = mf.to_device(arrays, framework=framework)
    for back, original in zip(mf.to_host(moved, framework="numpy"), arrays, strict=True):
        assert np.array_equal(back, original)
    for back, length in zip(mf.to_host(neighbours, framework="numpy"), lengths[::3], strict=True):
        assert_same(back, noise(length, seed=1))


def test_keeping_one_leaf_keeps_only_its_memory(device):
    kept = mf.to_device([noise(1000)] * 100)[7]
    assert mf.get_resource().stats().used_bytes == kept.nbytes


def test_targets_are_matched_by_key(device):
    out = {"b": np.zeros(2), "a": np.zeros(2)}
    assert mf.to_host(mf.to_device({"a": np.ones(2), "b": np.full(2, 2.0)}), out=out) is out
    assert (out["a"][0], out["b"][0]) == (1, 2)


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ({"a": [LEAF.copy()], "c": 1}, "keys"),
        ({"a": [], "b": 1}, "1 items"),
        ({"a": LEAF.copy(), "b": 1}, "is a list"),
        ({"a": [0], "b": 1}, "must be an array"),
        ({"a": [LEAF.copy()], "b": LEAF.copy()}, "has none"),
    ],
)
def test_unlike_trees_are_refused(device, out, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mf.to_host(mf.to_device({"a": [LEAF], "b": 1}), out=out)


def test_an_error_names_the_leaf(device):
    with pytest.raises(TypeError, match="Python objects") as caught:
        mf.to_device({"good": LEAF, "names": [np.array([None])]})
    assert "'names'" in caught.value.__notes__[-1]


def test_a_tree_that_contains_itself(device):
    loop = []
    loop.append(loop)
    with pytest.raises(RecursionError, match="contains itself"):
        mf.to_device(loop)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookups(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("kind", [Attributes, Lookups])
def test_dicts_whose_items_are_attributes(device, kind):
    moved = mf.to_device({"batch": kind(ids=LEAF), "config": kind(rate=1)})
    assert isinstance(moved["batch"].ids, mf.Array)
    assert moved["config"].rate == 1


def test_a_container_that_cannot_be_rebuilt_is_refused(device):
    class Row(tuple):
        def __new__(cls, *items):
            return super().__new__(cls, items)

    with pytest.raises(TypeError, match="Row cannot be rebuilt"):
        mf.to_device(Row(LEAF, LEAF))


def test_an_object_that_converts_to_an_array_is_a_source_only(device):
    class Series:
        def __array__(self, dtype=None, copy=None):
            return LEAF.copy()

    assert_same(mf.to_host(mf.to_device([Series()])[0]), LEAF)
    with pytest.raises(ValueError, match="read-only"):
        mf.copy(Series(), LEAF)


def test_more_tiny_arrays_than_a_ring_holds_with_their_padding(device):
    last = mf.to_device([LEAF] * 140_000)[-1]
    assert_same(mf.to_host(last), LEAF)
