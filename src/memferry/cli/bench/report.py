"""Running cases with a progress bar, and printing their rows."""

import json
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import memferry as mf
from memferry.cli.bench.measure import Case, Result
from memferry.cli.info import library_versions
from memferry.system import limits


def run_cases(cases: Mapping[str, Case], device: mf.Device, only: str, as_json: bool) -> None:
    chosen = {name: case for name, case in cases.items() if only.lower() in name.lower()}
    if not chosen:
        raise ValueError(f"no case is named like {only!r}; the cases are: {', '.join(cases)}")
    rows: list[Result] = []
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
        results = [row.as_json() for row in rows]
        print(json.dumps({**machine, "libraries": library_versions(), "rows": results}, indent=2))
    else:
        _print_table(rows, "{device} ({model}), CPUs: {cpus}, lanes: {lanes}".format(**machine))


def _print_table(rows: list[Result], title: str) -> None:
    if not rows:
        raise ValueError("nothing to compare: the libraries that these cases need are not installed")
    table = Table(*rows[0].COLUMNS, title=title, caption=rows[0].CAPTION, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row.cells())
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)
