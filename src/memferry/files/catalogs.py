"""Finding the arrays at a path: a file, known by its first bytes, or a model's folder or index."""

import json
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from memferry.errors import FormatError
from memferry.files import npy, safetensors
from memferry.files.layout import Catalog, brief, listed
from memferry.files.places import Place
from memferry.files.sources import Source

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
USUAL_STEM = "model"
SHARD_NUMBER = re.compile(r"-\d+-of-\d+\.")
NO_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # control characters and surrogates
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip",
    **{bytes([0x80, protocol]): "a pickle, which could run code" for protocol in range(2, 6)},
}


def open_catalog(place: Place, wanted: Collection[str] | None = None) -> Catalog:
    """Of a sharded model, the catalog has the `wanted` names alone, and the other shards are not opened."""
    file = place.open_unless_folder()
    if file is None:
        place = place.child(_choose(place.path, place.listing()))
        file = place.open()
    return _open_shards(place, file, wanted) if place.path.lower().endswith(".json") else _read_file(file)


def _read_file(file: Source) -> Catalog:
    start = file.read_head()
    if start.startswith(npy.MAGIC):
        return npy.read_catalog(file)
    # The length of a safetensors header can start like any other format, but it ends in zeros.
    has_length = start[4 : safetensors.LENGTH_BYTES] == bytes(4)
    has_brace = start.startswith(b"{", safetensors.LENGTH_BYTES)
    if has_length and has_brace:
        return safetensors.read_catalog(file)
    kind = next((kind for magic, kind in OTHER_FORMATS.items() if start.startswith(magic)), None)
    if kind is None and (has_length or has_brace):
        return safetensors.read_catalog(file)
    cause = f"it is {kind}" if kind else f"it starts with {start[:16]!r}" if start else "it is empty"
    raise FormatError(f"{file.name} is not a .npy or .safetensors file: {cause}")


def _choose(folder: str, names: list[str]) -> str:
    """The file that stands for a folder. As in transformers, a whole model comes before an index."""
    for name in (USUAL_STEM + SUFFIX, USUAL_STEM + INDEX_SUFFIX):
        if name in names:
            return name
    for suffix in (INDEX_SUFFIX, SUFFIX):
        found = [name for name in names if name.lower().endswith(suffix) and not name.startswith(".")]
        if len(found) > 1 or (found and suffix == SUFFIX and SHARD_NUMBER.search(found[0])):
            raise FormatError(f"{folder} has no one index for {listed(found)}; name the file to load")
        if found:
            return found[0]
    raise FormatError(f"{folder} is a folder with no {SUFFIX} file and no {INDEX_SUFFIX}")


def _open_shards(index: Place, file: Source, wanted: Collection[str] | None) -> Catalog:
    shard_names, metadata = _read_index(file)
    catalog = Catalog(index.path, "safetensors", [], {}, metadata)
    shards: dict[str, Catalog] = {}
    for name, shard_name in shard_names.items():
        if wanted is not None and name not in wanted:
            continue
        if shard_name not in shards:
            shards[shard_name] = _read_file(index.parent().child(shard_name).open())
            catalog.files += shards[shard_name].files
        shard = shards[shard_name]
        if name not in shard.arrays:
            raise FormatError(f"{shard.name} lacks tensor {brief(name)!r}, which {index.path} puts there")
        catalog.arrays[name] = shard.arrays[name]
    return catalog


def _read_index(file: Source) -> tuple[dict[str, str], dict[str, Any]]:
    """The shard of each tensor, and the metadata."""
    if file.size > safetensors.LONGEST_HEADER_BYTES:
        raise FormatError(
            f"{file.name} is above an index's limit of {safetensors.LONGEST_HEADER_BYTES:,} bytes"
        )
    text = file.read(0, file.size, "the index")
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.name} is not valid JSON: {brief(error)}") from error
    shard_names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_names, dict) or not all(isinstance(name, str) for name in shard_names.values()):
        raise FormatError(f"{file.name} is no model's index: it has no weight_map from tensors to files")
    # However a shard is spelt, it is opened once.
    plain = {name: _within_folder(file, name) for name in set(shard_names.values())}
    shard_names = {tensor: plain[name] for tensor, name in shard_names.items()}
    metadata = index.get("metadata")
    return shard_names, metadata if isinstance(metadata, dict) else {}


def _within_folder(index: Source, name: str) -> str:
    """Only the name is judged: the Hugging Face cache keeps every shard as a link to another folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or NO_TEXT.search(name):
        raise FormatError(f"{index.name} names a shard that is not within its folder: {brief(name)!r}")
    return str(path)
