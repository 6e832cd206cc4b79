"""The sweep of transfers and new arrays."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import memferry as mf
from memferry.cli.bench.measure import Case, Row, installed, require_equal
from memferry.cli.bench.sweep.libraries import Job, Library, Sweep, downloadable, mapped
from memferry.sizes import format_size

SIZES = (140, 39_000, 777_000, 23_000_000, 333_000_000)
STRIDED_SIZES = (39_000, 23_000_000)
Layout = Callable[[Any], Any]
# Every library has these views, on the host and on a device.
VIEWS: dict[str, Layout] = {
    "transposed": lambda matrix: matrix.T,
    "cropped": lambda matrix: matrix[1:-1, 1:-1],
    "stepped": lambda matrix: matrix[::2, ::3],
    "transposed and cropped": lambda matrix: matrix.T[1:, 1:],
    "one column": lambda matrix: matrix[:, 1],
}
# Users first make a plain array of these, which most libraries refuse.
AWKWARD: dict[str, Layout] = {
    "reversed": lambda matrix: matrix[::-1, ::-1],
    "big-endian": lambda matrix: matrix.astype(">f4"),
    "broadcast": lambda matrix: np.broadcast_to(matrix[0], matrix.shape),
}


def matrix_of(nbytes: int, seed: int = 0) -> Any:
    rows = max(int((nbytes / 4) ** 0.5), 3) | 1
    return np.random.default_rng(seed).random((rows, max(nbytes // 4 // rows, 3) | 1), np.float32)


def cases(sweep: Sweep) -> dict[str, Case]:
    found: dict[str, Case] = {}
    for nbytes in (size for size in SIZES if size <= sweep.largest_bytes):
        size = format_size(nbytes)
        for job in (uploads, downloads, copies, new_arrays, pinned_arrays):
            found[f"{job.__name__} {size}"] = partial(job, sweep, nbytes)
        if nbytes in STRIDED_SIZES:
            found |= {
                f"uploads {size} {name}": partial(uploads, sweep, nbytes, name) for name in VIEWS | AWKWARD
            }
            found |= {f"downloads {size} {name}": partial(downloads, sweep, nbytes, name) for name in VIEWS}
    return found | {"trees": partial(trees, sweep)}


def _laid_out(layout: str) -> Layout:
    return (VIEWS | AWKWARD).get(layout, lambda matrix: matrix)


def holds(expected: Any, result: Any) -> None:
    require_equal(mf.to_host(result, framework="numpy"), expected)


def uploads(sweep: Sweep, nbytes: int, layout: str = "dense") -> Iterator[Row]:
    data = _laid_out(layout)(matrix_of(nbytes))

    def theirs(library: Library) -> Job:
        if layout in AWKWARD:
            return Job(lambda array: library.adopt(array.astype(np.float32)), lambda: data)
        return Job(library.peer.upload, lambda: data)

    return sweep.compare(
        f"to_device {format_size(nbytes)} {layout}",
        lambda framework: Job(
            lambda array: mf.to_device(array, sweep.device, framework=framework), lambda: data
        ),
        theirs,
        partial(holds, data),
    )


def downloads(sweep: Sweep, nbytes: int, layout: str = "dense") -> Iterator[Row]:
    data, view = matrix_of(nbytes), _laid_out(layout)

    def ours(framework: str | None) -> Job | None:
        if framework is None and layout != "dense":
            return None
        return Job(
            mf.to_host, downloadable(view(mf.to_device(data, sweep.device, framework=framework)), framework)
        )

    def theirs(library: Library) -> Job | None:
        if library.framework is None and layout != "dense":
            return None
        kept = view(library.peer.upload(data))
        library.peer.settle(kept)
        return Job(library.peer.download, downloadable(kept, library.framework))

    check = partial(require_equal, expected=view(data))
    return sweep.compare(f"to_host {format_size(nbytes)} {layout}", ours, theirs, check)


def copies(sweep: Sweep, nbytes: int) -> Iterator[Row]:
    data = matrix_of(nbytes)
    for way in ("up", "down", "across"):

        def ends(framework: str | None, way: str = way) -> tuple[Any, Any]:
            to_device = partial(mf.to_device, device=sweep.device, framework=framework)
            to_host = partial(mf.to_host, framework="torch" if framework == "torch" else "numpy")
            target = to_host(-data) if way == "down" else to_device(-data)
            return target, to_host(data) if way == "up" else to_device(data)

        def ours(framework: str | None, way: str = way) -> Job:
            target, source = ends(framework)
            if way == "down":
                return Job(lambda _: mf.to_host(source, out=target))
            return Job(lambda _: mf.copy(target, source).result())

        def theirs(library: Library, way: str = way) -> Job | None:
            if library.framework in (None, "jax"):
                return None
            target, source = ends(library.framework)
            if library.framework == "torch":
                return Job(lambda _: target.copy_(source))
            if library.framework == "cupy" and way != "across":
                return Job(lambda _: target.set(source) if way == "up" else source.get(out=target))
            return Job(lambda _: library.module.copyto(target, source))

        yield from sweep.compare(f"copy {format_size(nbytes)} {way}", ours, theirs, partial(holds, data))


def new_arrays(sweep: Sweep, nbytes: int) -> Iterator[Row]:
    shape = matrix_of(nbytes).shape

    def check(call: str, result: Any) -> None:
        if call == "zeros":
            holds(np.zeros(shape), result)
        require_equal(result.shape, shape)

    for call in ("empty", "zeros"):

        def ours(framework: str | None, call: str = call) -> Job:
            create = getattr(mf, call)
            return Job(lambda _: create(shape, np.float32, sweep.device, framework=framework))

        def theirs(library: Library, call: str = call) -> Job | None:
            if library.module is None:
                return None
            create = partial(getattr(library.module, call), **dict(library.placement))
            return Job(lambda _: create(shape, dtype=library.module.float32))

        yield from sweep.compare(f"{call} {format_size(nbytes)}", ours, theirs, partial(check, call))


def pinned_arrays(sweep: Sweep, nbytes: int) -> Iterator[Row]:
    if sweep.device.kind != "cuda":  # no other library pins for these
        return iter(())
    shape = matrix_of(nbytes).shape

    def ours(framework: str | None) -> Job:
        framework = None if framework == "cupy" else framework  # its pinned arrays are NumPy's
        return Job(lambda _: mf.pinned_empty(shape, np.float32, framework=framework, device=sweep.device))

    def theirs(library: Library) -> Job | None:
        if library.framework == "torch":
            return Job(lambda _: library.module.empty(shape, dtype=library.module.float32, pin_memory=True))
        if library.framework == "cupy":
            empty_pinned = installed("cupyx").empty_pinned
            return Job(lambda _: empty_pinned(shape, np.float32))
        return None

    case = f"pinned_empty {format_size(nbytes)}"
    return sweep.compare(case, ours, theirs, lambda array: require_equal(array.shape, shape))


def _leaves(tree: Any) -> list[Any]:
    return [leaf for value in tree.values() for leaf in _leaves(value)] if isinstance(tree, dict) else [tree]


def trees(sweep: Sweep) -> Iterator[Row]:
    deep: dict[str, Any] = {}
    for level in range(60):
        deep = {"weights": matrix_of(900 + 100 * level, level), "inner": deep}
    sizes = np.geomspace(40, min(3_000_000, sweep.largest_bytes), 170).astype(int)
    shapes = {
        "a batch of 3": {
            f"part{index}": matrix_of(nbytes, index) for index, nbytes in enumerate((500, 7000, 60_000))
        },
        "60 levels": deep,
        "170 sizes": {f"layer{index}": matrix_of(nbytes, index) for index, nbytes in enumerate(sizes)},
    }
    for name, tree in shapes.items():
        yield from _tree(sweep, name, tree)


def _tree(sweep: Sweep, name: str, tree: Any) -> Iterator[Row]:
    def check(result: Any) -> None:
        for expected, leaf in zip(_leaves(tree), _leaves(result), strict=True):
            holds(expected, leaf)

    def upload(framework: str | None) -> Callable[[Any], Any]:
        return partial(mf.to_device, device=sweep.device, framework=framework)

    def download(call: Callable[[Any], Any], framework: str | None) -> Job:
        return Job(call, downloadable(upload(framework)(tree), framework))

    yield from sweep.compare(
        f"to_device of a tree, {name}",
        lambda framework: Job(upload(framework), lambda: tree),
        lambda library: Job(partial(mapped, library.peer.upload), lambda: tree) if library.module else None,
        check,
    )
    yield from sweep.compare(
        f"to_host of a tree, {name}",
        partial(download, mf.to_host),
        lambda library: (
            library.module and download(partial(mapped, library.peer.download), library.framework)
        ),
        check,
    )
