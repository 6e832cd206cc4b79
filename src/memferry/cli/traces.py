"""What `memferry replay` and `memferry report` do."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from memferry.cli.bench.measure import figure
from memferry.errors import FormatError
from memferry.sizes import format_size
from memferry.traces.ranking import CRITERIA, rank_pools, script_of
from memferry.traces.reading import printable, read_trace
from memferry.traces.trace import History, Trace

TracePath = Annotated[Path, typer.Argument(help="A memferry trace or an RMM CSV log.")]
ResourceName = Annotated[str, typer.Option(help="Only the resources named like this, such as 'pinned'.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A .html or .png file. By default, TRACE.html.")
]


def replay(path: Path, resource: str, as_json: bool) -> None:
    trace = _read(path, resource)
    resources = [_replay_one(history) for history in trace.histories]
    if as_json:
        print(
            json.dumps({"trace": trace.path, "truncated": trace.truncated, "resources": resources}, indent=2)
        )
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for facts in resources:
        _show(console, facts)
    for note in (
        "Ranks are in brackets. Times are the pool's own, with no driver behind it.",
        *trace.notes(),
    ):
        console.print(note, style="dim")


def report(path: Path, resource: str, output: Path | None) -> None:
    from memferry.traces.report import write_report  # needs the extra

    output = output or Path(f"{path}.html")
    write_report(_read(path, resource), output)
    print(printable(str(output)))


def _read(path: Path, resource: str) -> Trace:
    trace = read_trace(path)
    if not trace.histories:
        raise FormatError(f"{path}: the trace holds no events")
    exact = [history for history in trace.histories if history.resource == resource]
    chosen = exact or [history for history in trace.histories if resource in history.resource]
    if not chosen:
        names = ", ".join(history.resource for history in trace.histories)
        raise ValueError(f"no resource in {path} is named like {resource!r}; the resources are: {names}")
    return replace(trace, histories=chosen)


def _replay_one(history: History) -> dict[str, Any]:
    script = script_of(history)
    results = rank_pools(script, history.kind)
    notes = history.notes()
    if len(history.failures):
        largest = format_size(int(history.records["nbytes"][history.failures].max()))
        notes.append(f"Requests that failed are left out; the largest was for {largest}.")
    return {
        "resource": history.resource,
        "events": len(script),
        "peak_used_bytes": script.peak_bytes,
        "pools": [{**asdict(result), "ranks": result.ranks(results)} for result in results],
        "notes": notes,
    }


def _show(console: Console, facts: dict[str, Any]) -> None:
    totals = f": {facts['events']:,} events, at most {format_size(facts['peak_used_bytes'])} in use"
    console.print(Text.assemble((facts["resource"], "bold"), totals))
    for note in facts["notes"]:
        console.print(note)
    headings = ("Smallest\ncapacity", "Peak\nreserved", "Time", "Slabs\ntaken")
    columns = [Column(heading, justify="right") for heading in headings]
    table = Table(
        Column("Pool", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for pool in facts["pools"]:
        cells = [
            f"{figure(pool[name], 's' if name == 'seconds' else 'B')} ({pool['ranks'][name]})"
            for name in CRITERIA
        ]
        table.add_row(pool["pool"], *cells, f"{pool['upstream_allocations']:,}")
    console.print(table)
