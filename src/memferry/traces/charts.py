"""The pictures of a report. Each has a fixed resolution, so its size does not grow with the trace."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memferry.sizes import format_size, unit_for
from memferry.traces.snapshot import HOLDER_HEADINGS, Snapshot

try:
    from matplotlib import colors, style
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
except ModuleNotFoundError as error:
    raise ImportError("a report needs matplotlib: install memferry's [report] extra") from error

# One for each named holder, and one for the rest.
HOLDER_COLOURS = (
    "#3b75c4",
    "#ee8f2d",
    "#2a9d8f",
    "#9467bd",
    "#e3c23b",
    "#e07aa8",
    "#6cc3e0",
    "#8c5e48",
    "#77808c",
)
INK, USED, RESERVED, FAILED, GAP, IDLE = "#1f2933", "#3b75c4", "#c9d9ef", "#d1342f", "#e4e7eb", "#f6efdc"

WIDTH_INCHES, TIMELINE_INCHES, LAYOUT_INCHES, LINE_INCHES = 11, 3.2, 3.2, 0.23
COLUMNS, ROWS = 1000, 8

_STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "axes.titlepad": 10,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def _styled() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _save(figure: Any, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=130)
    return file.getvalue()


def svg_charts(snapshot: Snapshot) -> bytes:
    """Memory over time, above the layout. No name from the trace appears in it."""
    with _styled():
        figure = Figure((WIDTH_INCHES, TIMELINE_INCHES + LAYOUT_INCHES))
        timeline, layout = figure.subplots(2, gridspec_kw={"hspace": 0.06})
        _draw_timeline(timeline, snapshot)
        _draw_layout(layout, snapshot)
        return _save(figure, "svg")


def png_report(title: str, notes: list[str], snapshots: list[Snapshot]) -> bytes:
    """The whole report as one picture."""
    heights = [(len(_wrapped(notes)) + 0.5) * LINE_INCHES + 0.3]
    for snapshot in snapshots:
        heights += [(len(_wrapped(snapshot.summary())) + 0.5) * LINE_INCHES, TIMELINE_INCHES - 0.7]
        heights += [LAYOUT_INCHES - 0.7, (len(snapshot.holders) + 2) * LINE_INCHES]
    with _styled():
        figure = Figure((WIDTH_INCHES, sum(heights) + 2.2 * len(snapshots)))
        figure.get_layout_engine().set(w_pad=0.2, h_pad=0.08, hspace=0, rect=(0, 0, 1, 0.992))
        panels = iter(figure.subplots(len(heights), height_ratios=heights, squeeze=False).flat)
        _draw_text(next(panels), _shortened(title, 70), notes, 16)
        for snapshot in snapshots:
            _draw_text(next(panels), _shortened(snapshot.title, 80), snapshot.summary(), 13)
            _draw_timeline(next(panels), snapshot)
            _draw_layout(next(panels), snapshot)
            _draw_holders(next(panels), snapshot)
        return _save(figure, "png")


def _wrapped(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in textwrap.wrap(sentence, 125, max_lines=4)]


def _shortened(name: str, length: int) -> str:
    """A path's end says the most."""
    return name if len(name) <= length else "…" + name[1 - length :]


def _draw_text(axes: Any, title: str, sentences: list[str], title_points: int) -> None:
    axes.set_axis_off()
    axes.set_title(title, fontsize=title_points)
    axes.text(0, 1, "\n".join(_wrapped(sentences)), va="top", linespacing=1.6, in_layout=False)


def _highest_per_column(columns: NDArray[np.intp], values: NDArray[Any]) -> NDArray[np.float64]:
    """The most that a value was during each column, so that no spike is lost."""
    levels = np.concatenate([[0.0], values])
    highest: NDArray[np.float64] = levels[np.searchsorted(columns, np.arange(COLUMNS + 1))]
    np.maximum.at(highest, columns, levels[1:])
    return highest


def _draw_timeline(axes: Any, snapshot: Snapshot) -> None:
    history = snapshot.history
    times = np.maximum.accumulate(history.records["time_ns"]) / 1e9
    if not history.has_times or times[0] == times[-1]:
        times, label = np.arange(len(times), dtype=float), "events"
    elif times[-1] < 1:
        times, label = times * 1000, "milliseconds"
    else:
        label = "seconds"
    # The margin shows the state that the last record left.
    edges = np.linspace(times[0], times[-1] + ((times[-1] - times[0]) / 50 or 1), COLUMNS + 1)
    columns = np.searchsorted(edges, times, side="right") - 1
    series = [("used", history.used_bytes, USED)]
    if history.has_slabs:
        series.insert(0, ("reserved", history.records["reserved_bytes"], RESERVED))
    top = max(1, *(int(values.max()) for _, values, _ in series))
    unit_bytes, unit = unit_for(top)
    for name, values, colour in series:
        highest = _highest_per_column(columns, values) / unit_bytes
        text = f"{name}, at most {format_size(int(values.max()))}"
        axes.fill_between(edges, highest, step="post", color=colour, linewidth=0, label=text)
    if snapshot.failed:
        marks = edges[np.unique(columns[history.failures])]
        axes.plot(marks, np.full(len(marks), 1.06 * top / unit_bytes), "v", color=FAILED, label="failure")
    marker = {"color": FAILED} if snapshot.failed else {"color": INK, "label": "peak"}
    axes.axvline(edges[columns[snapshot.index]], linewidth=1, linestyle="--", **marker)
    axes.set(xlabel=label, ylabel=unit, xlim=(edges[0], edges[-1]), ylim=(0, 1.1 * top / unit_bytes))
    axes.set(title="Memory over time", axisbelow=True)
    axes.grid(axis="y", color=GAP)
    _add_legend(axes)


def _add_legend(axes: Any, **options: Any) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1.01), ncols=4, borderaxespad=0, **options)


def _draw_layout(axes: Any, snapshot: Snapshot) -> None:
    """The slabs as one strip, wrapped like lines of text."""
    layout, has_slabs = snapshot.layout, snapshot.history.has_slabs
    axes.set_title(f"Layout at {snapshot.moment}")
    row_bytes = (layout.nbytes + snapshot.idle_bytes) / ROWS
    if not row_bytes:
        axes.text(0.5, 0.5, "Nothing was held.", ha="center")
        axes.set_axis_off()
        return
    samples = (np.arange(ROWS * COLUMNS) + 0.5) * row_bytes / COLUMNS
    nearest = np.searchsorted(layout.block_offsets, samples, side="right") - 1
    inside = samples < np.append(layout.block_offsets + layout.block_sizes, 0)[nearest]
    shades = np.where(samples < layout.nbytes, -2, -1)
    shades[inside] = layout.block_holders[nearest[inside]]
    image = colors.to_rgba_array([*HOLDER_COLOURS, GAP, IDLE])[shades].reshape(ROWS, COLUMNS, 4)
    unit_bytes, unit = unit_for(int(row_bytes))
    width = row_bytes / unit_bytes
    axes.imshow(image, extent=(0, width, ROWS, 0), aspect="auto", interpolation="none")
    axes.hlines(range(ROWS + 1), 0, width, color="white", linewidth=5)
    slab_sizes = np.diff(layout.slab_offsets, append=layout.nbytes)
    for offsets, sizes, colour, thickness in (
        (layout.block_offsets, layout.block_sizes, "white", 0.5),
        (layout.slab_offsets, slab_sizes, INK, 1.2),
    ):
        # Edges closer together than this would hide what lies between them.
        rows, rests = np.divmod(offsets[sizes > 5 * row_bytes / COLUMNS], row_bytes)
        axes.vlines(
            rests / unit_bytes, rows + 0.1, rows + 0.9, color=colour, linewidth=thickness, clip_on=False
        )
    axes.set(xlabel=f"{unit} along each row; colours are the holders below", yticks=[], xlim=(0, width))
    axes.set_ylim(ROWS, 0)
    axes.spines[:].set_visible(False)
    keys = [Patch(color=GAP, label="free" if has_slabs else "not in use")]
    keys += [Patch(color=IDLE, label="idle slabs")] if snapshot.idle_bytes else []
    keys += axes.plot(
        [], "|", color=INK, markersize=10, label=f"start of a {'slab' if has_slabs else 'range'}"
    )
    _add_legend(axes, handles=keys)


def _draw_holders(axes: Any, snapshot: Snapshot) -> None:
    axes.set(
        title=f"Largest holders at {snapshot.moment}", xlim=(0, 1), ylim=(len(snapshot.holders) + 1, -1.5)
    )
    axes.set_axis_off()
    for row, (size, share, blocks, name) in enumerate([HOLDER_HEADINGS, *snapshot.holder_rows()], start=-1):
        for x, cell in ((0.11, size), (0.17, share), (0.25, blocks)):
            axes.text(x, row, cell, ha="right", va="center", alpha=0.6 if row < 0 else 1)
        axes.text(0.27, row, _shortened(name, 95), va="center", alpha=0.6 if row < 0 else 1, in_layout=False)
        if row >= 0:
            axes.plot(0.01, row, "s", color=HOLDER_COLOURS[row], markersize=9)
