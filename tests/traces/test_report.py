import html
import subprocess
import sys

import pytest
from PIL import Image
from support import MiB
from typer.testing import CliRunner

import memferry as mf
from memferry.cli.main import app
from memferry.traces.reading import read_trace
from memferry.traces.replay import VirtualMemory
from memferry.traces.snapshot import NAMED_HOLDERS, take_snapshot


def snapshot_of(path):
    return take_snapshot(read_trace(path).histories[0])


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def test_a_failure_is_explained(fragmented):
    snapshot = snapshot_of(fragmented)
    assert (snapshot.failed, snapshot.used_bytes, snapshot.idle_bytes) == (True, 8 * MiB, 0)
    assert snapshot.layout.block_offsets.tolist() == list(range(0, 16 * MiB, 2 * MiB))
    assert snapshot.layout.largest_gap_bytes == MiB
    assert [(holder.nbytes, holder.blocks) for holder in snapshot.holders] == [(8 * MiB, 8)]


def test_a_failure_that_reclaiming_cured_is_passed_over(tmp_path):
    memory = VirtualMemory(8 * MiB)
    neighbour = mf.Pool(memory, initial_bytes=8 * MiB)
    with mf.Recorder(mf.Pool(memory), tmp_path / "run") as recorder:
        recorder.allocate(6 * MiB)
    snapshot = snapshot_of(tmp_path / "run")
    assert (neighbour.stats().reserved_bytes, snapshot.failed, snapshot.used_bytes) == (0, False, 6 * MiB)


def test_small_holders_are_summed(log):
    rows = [f"allocate,{hex(size << 40)},{size},0\n" for size in range(1, NAMED_HOLDERS + 4)]
    log.write_text("".join(["Action,Pointer,Size,Stream\n", *rows]))
    snapshot = snapshot_of(log)
    assert [holder.nbytes for holder in snapshot.holders] == [*range(NAMED_HOLDERS + 3, 3, -1), 1 + 2 + 3]
    assert snapshot.layout.nbytes == snapshot.used_bytes


def test_the_page_is_self_contained_and_names_stay_text(fragmented):
    assert report(fragmented).stdout.strip() == f"{fragmented}.html"
    page = fragmented.with_suffix(".trace.html").read_text()
    assert html.escape("<script>$\\oops{$[/b]\ufffd模.py:1") in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:') == 2
    assert page.index("A request for 2 MiB failed") < page.index("host: peak use")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", ["fragmented", "log"])
def test_a_picture(request, tmp_path, source):
    assert report(request.getfixturevalue(source), "-o", tmp_path / "out.PNG").exit_code == 0
    assert Image.open(tmp_path / "out.PNG").format == "PNG"


@pytest.mark.parametrize("row", ["allocate failure,0,5,0", "free,0x100,5,0"])
def test_a_log_in_which_nothing_was_held(log, row):
    log.write_text(f"Action,Pointer,Size,Stream\n{row}\n")
    assert report(log).exit_code == 0


def test_the_input_is_never_overwritten(log, tmp_path):
    text = log.read_text()
    (tmp_path / "link.html").symlink_to(log)
    for output, cause in (
        (log, "overwrite"),
        (tmp_path / "link.html", "overwrite"),
        ("a.pdf", ".html or .png"),
    ):
        result = report(log, "-o", output)
        assert (result.exit_code, cause in result.stderr, log.read_text()) == (1, True, text)


def test_a_missing_matplotlib_names_the_extra(log):
    code = "import sys; sys.modules['matplotlib'] = None; from memferry.cli.main import app; app()"
    finished = subprocess.run([sys.executable, "-c", code, "report", log], capture_output=True, text=True)
    assert finished.stderr == "error: a report needs matplotlib: install memferry's [report] extra\n"
