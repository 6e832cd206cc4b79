"""Writing a report on a trace, as one HTML file or one PNG."""

import base64
from html import escape
from pathlib import Path

from memferry.traces import charts
from memferry.traces.reading import printable
from memferry.traces.snapshot import HOLDER_HEADINGS, Snapshot, take_snapshot
from memferry.traces.trace import Trace

# Each resource adds to the time and to the file's size.
MOST_RESOURCES = 6

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #f3f5f7; margin: 0 auto;
       max-width: 1120px; padding: 24px 16px; overflow-wrap: anywhere; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 20px; margin: 0 0 8px; }
h3 { font-size: 16px; margin: 12px 0 4px; }
p { margin: 2px 0; }
section { background: white; border: 1px solid #dde2e7; border-top: 4px solid #3b75c4; border-radius: 6px;
          margin-top: 20px; padding: 20px 24px; }
section.failed { border-top-color: #d1342f; }
img { display: block; width: 100%; margin-top: 20px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 10px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e4e7eb; }
th { color: #616e7c; font-weight: normal; }
th:last-child, td:last-child { text-align: left; white-space: normal; width: 100%; }
td:last-child { font: 13px ui-monospace, monospace; }
td span { display: block; width: 14px; height: 14px; border-radius: 3px; }
"""


def write_report(trace: Trace, output: Path) -> None:
    """The name's ending, .html or .png, chooses the kind. Resources that ran out of memory come first."""
    if output.exists() and output.samefile(trace.path):
        raise ValueError(f"the report would overwrite the trace {trace.path}; name another file")
    render = {".html": _html_report, ".htm": _html_report, ".png": charts.png_report}.get(
        output.suffix.lower()
    )
    if render is None:
        raise ValueError(f"the report's name must end in .html or .png, not {output.name!r}")
    ranked = sorted(trace.histories, key=lambda one: (not len(one.failures), -one.used_bytes.max()))
    notes = [f"Events: {sum(history.event_count for history in ranked):,}.", *trace.notes()]
    if left_out := ", ".join(history.resource for history in ranked[MOST_RESOURCES:]):
        notes.append(f"Not shown, unless chosen with --resource: {left_out}.")
    snapshots = [take_snapshot(history) for history in ranked[:MOST_RESOURCES]]
    output.write_bytes(render(f"Memory report: {printable(Path(trace.path).name)}", notes, snapshots))


def _html_report(title: str, notes: list[str], snapshots: list[Snapshot]) -> bytes:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_CSS}</style>
<h1>{escape(title)}</h1>
{_tags("p", notes)}
{"".join(map(_section, snapshots))}
</html>
""".encode()


def _tags(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _section(snapshot: Snapshot) -> str:
    picture = base64.b64encode(charts.svg_charts(snapshot)).decode()
    rows = "\n".join(
        f'<tr><td><span style="background: {colour}"></span></td>{_tags("td", cells)}</tr>'
        for colour, cells in zip(charts.HOLDER_COLOURS, snapshot.holder_rows(), strict=False)
    )
    return f"""<section class="{"failed" if snapshot.failed else "peak"}">
<h2>{escape(snapshot.title)}</h2>
{_tags("p", snapshot.summary())}
<img alt="Memory over time, and the layout at {snapshot.moment}" src="data:image/svg+xml;base64,{picture}">
<h3>Largest holders at {snapshot.moment}</h3>
<table>
<tr>{_tags("th", ["", *HOLDER_HEADINGS])}</tr>
{rows}
</table>
</section>
"""
