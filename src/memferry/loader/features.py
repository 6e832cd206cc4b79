"""`Feature`."""

from collections.abc import Iterable, Mapping
from typing import Any

from memferry.arrays import dtypes
from memferry.loader.checks import whole_number

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Feature:
    """How a `Loader` makes one array of each batch: from one column, or from a list of them as a matrix.

    `dtype` converts; a value that an integer type cannot hold exactly is an error. `fill` stands for nulls,
    padding and unknown words. `pad_to` pads or cuts a list column to that length. `vocabulary`, a sequence or
    a mapping to ids, and `hash_buckets` turn strings or integers into ids; with both, the buckets follow the
    vocabulary's ids and take what it lacks.
    """

    def __init__(
        self,
        names: str | Iterable[str],
        *,
        dtype: Any = None,
        fill: Any = None,
        pad_to: int | None = None,
        hash_buckets: int | None = None,
        vocabulary: Iterable[Any] | Mapping[Any, int] | None = None,
    ) -> None:
        if not isinstance(names, Iterable) or isinstance(names, bytes | set | frozenset):
            raise TypeError(f"a feature is made of a column's name or a list of them, not {names!r}")
        self.names = names if isinstance(names, str) else tuple(names)
        if self.names == ():
            raise ValueError("a feature needs at least one column")
        self.dtype = None if dtype is None else dtypes.native(dtypes.resolve(dtype))
        if self.dtype is not None and self.dtype.kind not in "biu" and self.dtype.name not in _FLOATS:
            raise TypeError(f"dtype must be bool, an integer type or one of {_FLOATS}, not {self.dtype}")
        self.fill = fill
        self.pad_to = None if pad_to is None else whole_number("pad_to", pad_to, 1)
        self.hash_buckets = None if hash_buckets is None else whole_number("hash_buckets", hash_buckets, 1)
        if self.hash_buckets is not None and self.hash_buckets >= 2**63:
            raise ValueError(f"hash_buckets must be below 2**63, not {self.hash_buckets}")
        self.vocabulary = None if vocabulary is None else _numbered(vocabulary)

    def __repr__(self) -> str:
        options = {**vars(self), "vocabulary": self.vocabulary and f"<{len(self.vocabulary):,} words>"}
        given = [
            f"{name}={value}" for name, value in options.items() if value is not None and name != "names"
        ]
        return f"Feature({', '.join([repr(self.names), *given])})"


def _numbered(vocabulary: Any) -> dict[Any, int]:
    # A set's order changes from run to run, and the ids would with it.
    if not isinstance(vocabulary, Iterable) or isinstance(vocabulary, str | bytes | set | frozenset):
        raise TypeError(f"a vocabulary is a sequence or a mapping to ids, not a {type(vocabulary).__name__}")
    if isinstance(vocabulary, Mapping):
        ids = {word: whole_number("a vocabulary's id", number) for word, number in vocabulary.items()}
    else:
        words = vocabulary.tolist() if hasattr(vocabulary, "tolist") else list(vocabulary)
        ids = {word: number for number, word in enumerate(words)}
        if len(ids) < len(words):
            repeated = next(word for number, word in enumerate(words) if ids[word] != number)
            raise ValueError(f"the vocabulary has {repeated!r} more than once")
    if not ids:
        raise ValueError("the vocabulary is empty")
    return ids
