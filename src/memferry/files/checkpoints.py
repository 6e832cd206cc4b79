"""What a .safetensors file records, in one entry of its metadata, to bring a tree back as it was.

The entry is a JSON object. All but its version may be left out.

    version   1
    tree      the root node; without it, a dict of the arrays in the header's order
    tensors   the names of the arrays that were PyTorch's, or true for all
    host      the names of the host arrays that lay beside others of another kind
    ties      for each array that was one and the same as an earlier one, that one's name
    implied   the keys of the metadata that the caller did not give
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from memferry.arrays.view import View
from memferry.errors import FormatError
from memferry.files import safetensors
from memferry.files.collector import CollectorPaused
from memferry.files.layout import LONE_NAME, Catalog, Layout, brief, listed
from memferry.files.moving import identity, is_tensor
from memferry.files.nodes import Decoder, Encoder, entries
from memferry.system.guards import Guarded

KEY = "memferry"
VERSION = 1
# The trees of files that describe none.
FLAT = ["flat"]
LONE = ["array", LONE_NAME]


def lay_out(data: Any, metadata: Mapping[str, str] | None) -> Layout:
    given = dict(metadata or {})
    for key, value in given.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"cannot save metadata {key!r}: safetensors takes only text, not {brief(repr(value))}"
            )
    if KEY in given:
        raise ValueError(f"cannot save metadata {KEY!r}: that key holds the description of the tree")
    encoder = Encoder()
    tree = encoder.encode(data, None, 0, False)
    arrays = encoder.arrays
    tensors = [name for name, view in arrays.items() if is_tensor(view)]
    optional = {
        "tensors": tensors and (len(tensors) == len(arrays) or tensors),
        "host": _kept_on_host(arrays, encoder.numpy_names),
        "ties": _ties(arrays),
        # Releases of transformers before 5 refuse a file that has metadata but no format.
        "implied": ["format"] if tensors and "format" not in given else [],
    }
    record = {key: value for key, value in optional.items() if value}
    if type(data) is not dict or list(data) != list(arrays) or any(node[0] != "array" for node in tree[2::2]):
        record["tree"] = tree
    if "implied" in record:
        given["format"] = "pt"
    if record:
        given[KEY] = json.dumps({"version": VERSION, **record}, separators=(",", ":"))
    return safetensors.lay_out(arrays, given)


def _kept_on_host(arrays: dict[str, View], numpy_names: set[str]) -> list[str]:
    """Such as an optimizer's step counts and the states of random generators, which must stay there."""
    on_host = [name for name, view in arrays.items() if view.device is None]
    if len(on_host) < len(arrays):
        return on_host
    return [name for name in on_host if name in numpy_names] if len(numpy_names) < len(arrays) else []


def _ties(arrays: dict[str, View]) -> dict[str, str]:
    firsts: dict[tuple[Any, ...], str] = {}
    return {
        name: first
        for name, view in arrays.items()
        if view.nbytes and (first := firsts.setdefault(identity(view), name)) != name
    }


@dataclass
class Selection:
    """What a call has asked for."""

    names: list[str]  # of its arrays
    has_plain_values: bool
    build: Callable[[dict[str, Any]], Any]  # the result, from those arrays


@dataclass
class Checkpoint:
    catalog: Catalog
    metadata: dict[str, Any]  # as it was given
    tree: Any
    tensors: set[str] | bool = False
    host: set[str] = field(default_factory=set)
    ties: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, catalog: Catalog) -> "Checkpoint":
        if KEY not in catalog.metadata:
            return cls(catalog, catalog.metadata, LONE if catalog.format == "npy" else FLAT)
        with _reading_description(catalog):
            record = json.loads(catalog.metadata[KEY])
            if record["version"] != VERSION:
                raise FormatError(
                    f"{catalog.name} describes its tree in version {brief(record['version'])}, "
                    f"and this release reads up to {VERSION}; upgrade memferry"
                )
            hidden = {KEY, *record.get("implied", ())}
            tensors, arrays = record.get("tensors", ()), catalog.arrays
            # A library that rewrites a file may keep the metadata and change one of two tied arrays.
            ties = record.get("ties", {}) if catalog.has_our_header else {}
            for name, first in ties.items():
                if (arrays[name].shape, arrays[name].dtype) != (arrays[first].shape, arrays[first].dtype):
                    raise ValueError(f"{name!r} cannot be tied to {first!r}")
            return cls(
                catalog,
                {key: value for key, value in catalog.metadata.items() if key not in hidden},
                record.get("tree", FLAT),
                tensors is True or set(tensors) or False,
                set(record.get("host", ())),
                ties,
            )

    def select(self, wanted: list[Any] | None) -> Selection:
        """Everything, or a dict of some arrays and of some entries at the top of the tree."""
        arrays = self.catalog.arrays
        if wanted is None and self.tree is FLAT:
            return Selection(list(arrays), False, lambda loaded: loaded)
        if wanted is None and self.tree is LONE:
            return Selection([LONE_NAME], False, itemgetter(LONE_NAME))
        node = self.tree if wanted is None else self._pick(wanted)
        met: dict[str, Any] = defaultdict(list)  # like an array, a list can be no key
        with _reading_description(self.catalog):
            decoder = Decoder(met.__getitem__)
            decoder.decode(node, 0)
        if strays := met.keys() - arrays.keys() if wanted is not None else met.keys() ^ arrays.keys():
            raise FormatError(
                f"{self.catalog.name} was changed after memferry saved it: its tree and tensors differ in "
                f"{brief(sorted(map(str, strays)))}; load its tensors with names="
            )
        return Selection(
            list(met), decoder.met_plain_value, lambda loaded: Decoder(loaded.__getitem__).decode(node, 0)
        )

    def _pick(self, wanted: list[Any]) -> list[Any]:
        with _reading_description(self.catalog):
            tops = entries(self.tree)
        if absent := [repr(name) for name in wanted if name not in tops and name not in self.catalog.arrays]:
            raise KeyError(f"{self.catalog.name} has nothing named {listed(absent)}")
        return ["dict", *[part for name in wanted for part in (name, tops.get(name, ["array", name]))]]


@contextmanager
def _reading_description(catalog: Catalog) -> Iterator[None]:
    try:
        with Guarded(CollectorPaused()):
            yield
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise FormatError(
            f"{catalog.name} has a damaged description of its tree: {brief(repr(error))}"
        ) from error
