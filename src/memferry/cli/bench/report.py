"""Running cases with a progress bar, and printing their rows."""

import json
from collections.abc import Mapping
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import memferry as mf
from memferry.cli.bench.measure import Case, Row
from memferry.cli.info import library_versions
from memferry.sizes import format_size
from memferry.system import limits


def run_cases(cases: Mapping[str, Case], device: mf.Device, only: str, as_json: bool) -> None:
    chosen = {name: case for name, case in cases.items() if only.lower() in name.lower()}
    if not chosen:
        raise ValueError(f"no case is named like {only!r}; the cases are: {', '.join(cases)}")
    rows: list[Row] = []
    errors = Console(stderr=True)
    # A bar that redraws itself would be one more thread in the measurements.
    with Progress(
        console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(chosen))
        for done, (name, case) in enumerate(chosen.items()):
            progress.update(task, description=name, completed=done, refresh=True)
            if progress.disable:
                errors.print(f"[{done + 1}/{len(chosen)}] {name}", markup=False)
            rows += case()
    machine = {
        "device": device.name,
        "model": device.model,
        "cpus": limits.cpu_share(),
        "lanes": limits.lane_count(),
    }
    if as_json:
        results = [{**asdict(row), "ratio": row.ratio, "met": row.met} for row in rows]
        print(json.dumps({**machine, "libraries": library_versions(), "rows": results}, indent=2))
    else:
        _print_table(rows, "{device} ({model}), CPUs: {cpus}, lanes: {lanes}".format(**machine))


def _print_table(rows: list[Row], title: str) -> None:
    table = Table(
        "Case", "memferry", "Against", "Its figure", "Ratio", "Target", title=title, box=box.SIMPLE_HEAD
    )
    table.caption = "A ratio above 1 is in memferry's favour."
    for row in rows:
        verdict = (
            "" if row.target is None else f"{row.target:.3g} " + ("[green]met" if row.met else "[red]missed")
        )
        table.add_row(
            row.case,
            figure(row.ours, row.unit),
            row.against,
            figure(row.theirs, row.unit),
            f"{row.ratio:.2f}",
            verdict,
        )
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)


def figure(value: float, unit: str) -> str:
    if unit == "B":
        return format_size(int(value))
    if unit == "/s":
        return f"{value:,.0f}/s"
    scale, name = next(
        step
        for step in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
        if value >= step[0] or step[1] == "ns"
    )
    return f"{value / scale:.3g} {name}" if value / scale < 100 else f"{value / scale:.0f} {name}"
