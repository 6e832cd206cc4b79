"""The sweep of raw files, .npy files and checkpoints."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.disk import flush
from memferry.cli.bench.measure import Case, Row, installed, require_equal, torch_name
from memferry.cli.bench.sweep.arrays import holds, matrix_of
from memferry.cli.bench.sweep.libraries import Job, Library, Sweep, downloadable
from memferry.sizes import format_size

SIZES = (3000, 777_000, 23_000_000)
CHECKPOINTS = {"5 small tensors": (5, 3000), "170 tensors": (170, 3_000_000)}  # count, largest


def cases(sweep: Sweep, folder: Path) -> dict[str, Case]:
    found: dict[str, Case] = {
        f"files {format_size(nbytes)}": partial(single_arrays, sweep, folder, nbytes)
        for nbytes in SIZES
        if nbytes <= sweep.largest_bytes
    }
    if installed("safetensors"):
        found |= {f"checkpoint of {name}": partial(checkpoints, sweep, folder, name) for name in CHECKPOINTS}
    return found


def _durably(write: Callable[[Path], object], path: Path) -> Path:
    """As memferry saves: the old file stays whole until the new one is on the disk."""
    draft = path.with_stem("draft")
    write(draft)
    flush(draft, with_name=False)
    os.replace(draft, path)
    flush(path.parent, with_name=False)
    return path


def _on_device(sweep: Sweep, data: Any, framework: str | None) -> Callable[[], Any]:
    return downloadable(mf.to_device(data, sweep.device, framework=framework), framework)


def _host_view(sweep: Sweep, library: Library) -> Callable[[Any], Any]:
    if sweep.device.kind == "cpu":
        return np.asarray
    return lambda array: np.asarray(library.peer.download(array))


def single_arrays(sweep: Sweep, folder: Path, nbytes: int) -> Iterator[Row]:
    data, size = matrix_of(nbytes), format_size(nbytes)
    path, saved = folder / "array.npy", folder / "saved.npy"
    for layout, array in (("", data), (" in Fortran order", data.T)):
        np.save(path, array)
        yield from sweep.compare(
            f"load .npy {size}{layout}",
            lambda framework: Job(lambda _: mf.load(path, sweep.device, framework=framework)),
            lambda library: Job(lambda _: library.adopt(np.load(path))),
            partial(holds, array),
        )
    yield from sweep.compare(
        f"read {size}",
        lambda framework: Job(lambda _: mf.read(path, sweep.device, offset=77, framework=framework)),
        lambda library: Job(lambda _: library.adopt(np.fromfile(path, np.uint8, offset=77))),
        partial(holds, np.fromfile(path, np.uint8, offset=77)),
    )
    writers: dict[str, tuple[Any, Any, Any]] = {
        "save .npy": (mf.save, np.save, np.load),
        "write": (mf.write, lambda path, array: array.tofile(path), partial(np.fromfile, dtype=np.float32)),
    }
    for name, (ours, theirs, read_back) in writers.items():
        yield from _saves(
            sweep,
            f"{name} {size}",
            data,
            partial(ours, saved),
            lambda view, array, write=theirs: _durably(lambda draft: write(draft, view(array)), saved),  # type: ignore[misc]
            lambda _, read=read_back: require_equal(read(saved).reshape(data.shape), data),  # type: ignore[misc]
        )


def _saves(
    sweep: Sweep,
    case: str,
    data: Any,
    ours: Callable[[Any], Any],
    theirs: Callable[[Any, Any], Any],
    check: Callable[[Any], None],
) -> Iterator[Row]:
    def plain(library: Library) -> Job | None:
        if library.framework is None:
            return None
        return Job(partial(theirs, _host_view(sweep, library)), _on_device(sweep, data, library.framework))

    return sweep.compare(case, lambda framework: Job(ours, _on_device(sweep, data, framework)), plain, check)


def checkpoints(sweep: Sweep, folder: Path, name: str) -> Iterator[Row]:
    count, largest_bytes = CHECKPOINTS[name]
    sizes = np.geomspace(40, min(largest_bytes, sweep.largest_bytes), count).astype(int)
    tensors = {f"layer{index}.weight": matrix_of(nbytes, index) for index, nbytes in enumerate(sizes)}
    path, for_numpy = folder / "model.safetensors", installed("safetensors.numpy")
    for_numpy.save_file(tensors, path)

    def check(loaded: Any) -> None:
        for key, expected in tensors.items():
            holds(expected, loaded[key])

    def plain_load(library: Library) -> Job | None:
        if library.framework == "torch":
            load = installed("safetensors.torch").load_file
            # On the CPU a mapped file is not read at all.
            options = {"backend": "pread"} if sweep.device.kind == "cpu" else {}
            return Job(lambda _: load(path, torch_name(sweep.device), **options))
        if library.framework is None:
            return None
        return Job(lambda _: {key: library.adopt(array) for key, array in for_numpy.load_file(path).items()})

    def plain_inspect(_: object) -> Any:
        with installed("safetensors").safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: (part.get_shape(), part.get_dtype()) for key, part in slices.items()
            }, file.metadata()

    yield from sweep.compare(
        f"load {name}",
        lambda framework: Job(lambda _: mf.load(path, sweep.device, framework=framework)),
        plain_load,
        check,
    )
    yield from sweep.compare(
        f"inspect {name}",
        lambda framework: None if framework else Job(lambda _: mf.inspect(path)),
        lambda library: None if library.framework == "jax" else Job(plain_inspect),
        lambda found: require_equal(sorted(found.names), sorted(tensors)),
    )
    yield from _saves(
        sweep,
        f"save {name}",
        tensors,
        partial(mf.save, path),
        lambda view, tree: _durably(
            partial(for_numpy.save_file, {key: view(tree[key]) for key in tree}), path
        ),
        lambda _: check(for_numpy.load_file(path)),
    )
