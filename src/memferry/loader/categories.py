"""Words to ids, on the host. A word is a string or an integer."""

import operator
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.loader.features import Feature
from memferry.loader.mixing import hash_integers, hash_strings

_BYTES = pa.large_binary()
_TEXTS = (pa.string(), pa.binary(), pa.large_string(), _BYTES, pa.string_view(), pa.binary_view())
_RANGES = {pa.int64(): range(-(2**63), 2**63), pa.uint64(): range(2**64)}


def is_text(kind: Any) -> bool:
    return bool(kind in _TEXTS or pa.types.is_fixed_size_binary(kind))


class Categories:
    """A feature's vocabulary and hash buckets."""

    def __init__(self, feature: Feature, of_text: bool) -> None:
        self.of_text = of_text
        self._buckets = feature.hash_buckets or 0
        vocabulary = feature.vocabulary or {}
        try:
            self._words = {
                kind: _words_as(kind, list(vocabulary)) for kind in ([_BYTES] if of_text else _RANGES)
            }
        except (pa.ArrowException, TypeError) as error:
            wanted = "strings" if of_text else "integers"
            raise TypeError(f"{feature} is made of {wanted}, so its vocabulary must be too") from error
        self._ids = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
        self._first_bucket = max(vocabulary.values(), default=-1) + 1
        self.bounds = min(vocabulary.values(), default=0), self._first_bucket + self._buckets - 1

    def encode(self, words: Any, column: str, *, may_be_unknown: bool) -> Any:
        """The ids for a chunked array, as one array. A null stays one, and so may an unknown word."""
        held = words.cast(_BYTES if self.of_text else words.type if words.type in _RANGES else pa.int64())
        missing = held.is_null().to_numpy() if held.null_count else None
        ids = self._hashed(held) if self._buckets else np.zeros(len(held), np.int64)
        if len(self._ids):
            import pyarrow.compute as pc

            found = pc.index_in(held, self._words[held.type], skip_nulls=True).fill_null(-1).to_numpy()
            unknown = found < 0
            ids = np.where(unknown, ids, self._ids[found])
            if not self._buckets:
                strangers = np.flatnonzero(unknown if missing is None else unknown & ~missing)
                if len(strangers) and not may_be_unknown:
                    raise ValueError(
                        f"column {column!r} has {words[strangers[0]].as_py()!r}, which is not in its "
                        "vocabulary; give such words an id with fill= or hash_buckets="
                    )
                missing = unknown
        return pa.array(ids, mask=missing)

    def _hashed(self, held: Any) -> Any:
        hashes = [np.empty(0, np.uint64), *[_hashes(chunk) for chunk in held.chunks if len(chunk)]]
        return (np.concatenate(hashes) % np.uint64(self._buckets)).view(np.int64) + self._first_bucket


def _words_as(kind: Any, words: list[Any]) -> Any:
    """An integer that the type cannot hold becomes a null, which matches nothing."""
    if kind in _RANGES:
        held = _RANGES[kind]
        words = [word if word is not None and operator.index(word) in held else None for word in words]
    return pa.array(words, kind)


def _hashes(words: Any) -> Any:
    buffers, skipped_bytes = words.buffers(), 8 * words.offset
    if words.type != _BYTES:
        return hash_integers(np.frombuffer(buffers[1], np.uint64, len(words), skipped_bytes))
    offsets = np.frombuffer(buffers[1], np.int64, len(words) + 1, skipped_bytes)
    return hash_strings(offsets, np.frombuffer(buffers[2] or b"", np.uint8))
