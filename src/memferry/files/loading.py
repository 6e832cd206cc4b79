"""Filling new arrays, or the caller's, from a catalog."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from memferry.arrays.view import View
from memferry.backends import discovery
from memferry.backends.device import Device
from memferry.files import moving, remote
from memferry.files.checkpoints import Checkpoint, Selection
from memferry.files.layout import listed
from memferry.files.nodes import name_at
from memferry.files.progress import ProgressOption, reporting
from memferry.files.sources import LocalFile, RemoteFile, Source


def home_for(device: Any, framework: str | None) -> Device | None:
    """The device for new arrays. With none named, NumPy's go to the host, as they could be on no GPU."""
    return None if device is None and framework == "numpy" else discovery.device(device)


def reading[Result](
    name: str,
    files: list[Source],
    sources: list[View],
    progress: ProgressOption,
    work: Callable[[moving.Advance | None], Result],
    *,
    whole: bool,
) -> Result:
    """Do the `work` that reads `sources`. Others may write to local files that are not read as a `whole`."""
    extents = moving.extents(sources)
    with reporting(progress, name, sum([extent.nbytes for extent in extents.values()])) as advance:
        for file in files:
            if isinstance(file, LocalFile) and (extent := extents.get(file.handle)):
                file.expect(extent.nbytes, extent.low, extent.high)
        result = work(advance)
        for file in files:
            if whole or not isinstance(file, LocalFile):
                file.check_unchanged()
    return result


def _are_remote(sources: list[View]) -> bool:
    return bool(sources) and isinstance(sources[0].file, RemoteFile)


def fill(targets: list[View], sources: list[View], advance: moving.Advance | None) -> None:
    (remote.download if _are_remote(sources) else moving.copy_views)(targets, sources, advance)


def fetch(
    sources: list[View], home: Device | None, framework: str | None, advance: moving.Advance | None
) -> list[Any]:
    """A new array for each source."""
    if home is not None and moving.are_many_and_small(sources) and not _are_remote(sources):
        return moving.fetch_in_batches(sources, home, framework, advance)
    targets = moving.new_arrays(sources, home, framework)
    fill(targets, sources, advance)
    return moving.finish(targets)


def load_new(
    checkpoint: Checkpoint, selection: Selection, device: Any, framework: str | None, progress: ProgressOption
) -> Any:
    catalog = checkpoint.catalog
    chosen = set(selection.names) if checkpoint.ties else set()
    ties = {
        name: first
        for name, first in checkpoint.ties.items()
        if name in chosen and first in chosen and first not in checkpoint.ties
    }
    own_names = [name for name in selection.names if name not in ties] if ties else selection.names
    kinds = _by_kind(checkpoint, own_names, device, framework)
    sources = list(map(catalog.arrays.__getitem__, own_names))

    def fetch_all(advance: moving.Advance | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for (home, maker), names in kinds.items():
            views = sources if len(kinds) == 1 else [catalog.arrays[name] for name in names]
            found.update(zip(names, fetch(views, home, maker, advance), strict=True))
        return found

    loaded = reading(catalog.name, catalog.files, sources, progress, fetch_all, whole=True)
    if ties or len(kinds) > 1:
        loaded = {name: loaded[ties.get(name, name)] for name in selection.names}
    return selection.build(loaded)


def _by_kind(
    checkpoint: Checkpoint, names: list[str], device: Any, framework: str | None
) -> dict[tuple[Device | None, str | None], list[str]]:
    """The names by the device and the framework that they are to have. What is not chosen is as it was."""
    home = home_for(device, framework)
    on_host = checkpoint.host if device is None else set()
    tensors = framework is None and checkpoint.tensors
    if tensors and importlib.util.find_spec("torch") is None:
        tensors = False
    if not on_host and isinstance(tensors, bool):
        return {(home, "torch" if tensors else framework): names}
    groups: dict[tuple[Device | None, str | None], list[str]] = {}
    for name in names:
        maker = "torch" if tensors is True or (tensors and name in tensors) else framework
        kind = (None, None if maker == "cupy" else maker) if name in on_host else (home, maker)
        groups.setdefault(kind, []).append(name)
    return groups


def load_into(
    checkpoint: Checkpoint, selection: Selection, out: Any, is_partial: bool, progress: ProgressOption
) -> Any:
    """Nothing is written unless all of `out` fits. If `is_partial`, it may have further arrays."""
    catalog = checkpoint.catalog
    views = _views_by_name(out, selection.names)
    pairs: dict[Any, tuple[View, View]] = {}
    unexpected, misfits = [], []
    for name in selection.names:
        if name not in views:
            unexpected.append(repr(name))
            continue
        try:
            # Of tied arrays the last is loaded, as in load_state_dict.
            pairs[moving.identity(views[name])] = moving.writable_pair(views[name], catalog.arrays[name])
        except ValueError as error:
            misfits.append(f"{name!r} ({error})")
    loaded = set(selection.names)
    covered = {moving.identity(view) for name, view in views.items() if name in loaded}
    missing = [
        repr(name)
        for name, view in views.items()
        if not is_partial and name not in loaded and not (view.nbytes and moving.identity(view) in covered)
    ]
    faults = {"missing from the file": missing, "unexpected in the file": unexpected, "not fitting": misfits}
    if causes := [f"{fault}: {listed(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"{catalog.name} does not match out=; {'; '.join(causes)}")
    moving.mark_written([views[name] for name in selection.names])
    targets, sources = [target for target, _ in pairs.values()], [source for _, source in pairs.values()]
    reading(catalog.name, catalog.files, sources, progress, partial(fill, targets, sources), whole=True)
    if selection.has_plain_values:
        return selection.build({name: views[name].owner for name in selection.names})
    return out


def _views_by_name(out: Any, names: list[str]) -> dict[str, View]:
    if hasattr(type(out), "state_dict"):
        raise TypeError(f"out= takes arrays, not a {type(out).__name__}; pass its state_dict()")
    views: dict[str, View] = {}
    for keys, view in moving.views_by_path(out):
        name = names[0] if not keys and len(names) == 1 else name_at(keys)
        if views.setdefault(name, view) is not view:
            raise ValueError(f"two arrays of out= have the name {name!r}; load this file without out=")
    return views
