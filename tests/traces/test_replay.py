import json

import numpy as np
import pytest
from support import GiB, MiB
from typer.testing import CliRunner

import memferry as mf
from memferry.cli.main import app
from memferry.memory.recipes import POOL_TYPES
from memferry.traces.ranking import rank_pools, script_of
from memferry.traces.reading import read_trace
from memferry.traces.replay import Script, VirtualMemory, play


def script_from(*events):
    """Each event is (is_free, address, size, stream)."""
    return Script.from_events(*np.array(events).T)


def churn():
    random = np.random.default_rng(0)
    slots, sizes = random.integers(0, 20, 300).repeat(2), random.integers(1, 3 * MiB, 600)
    return Script.from_events(np.tile([True, False], 300), slots, sizes, random.integers(0, 100, 600))


def test_stray_frees_and_empty_blocks_are_left_out():
    script = script_from(
        (1, 9, 5, 0), (0, 1, 100, 0), (0, 2, 0, 0), (1, 2, 0, 0), (1, 1, 0, 7), (1, 1, 100, 0)
    )
    assert (len(script), script.peak_bytes) == (2, 100)
    assert play(Script.from_events([], [], [], []), VirtualMemory()).completed
    with pytest.raises(ValueError, match="one length"):
        Script.from_events([0], [1, 2], [3], [0])


@pytest.mark.parametrize("kind", ["device", "pinned", "host"])
def test_playing_on_a_real_resource_leaves_nothing_live(device, kind):
    script, resource = churn(), mf.get_resource(device, kind)
    assert play(script, resource).completed
    assert (resource.stats().peak_bytes, resource.stats().live_buffers) == (script.peak_bytes, 0)


def test_playing_stops_where_there_is_no_room():
    script = script_from((0, 1, 900 * GiB, 0), (0, 2, 100 * GiB, 0), (1, 1, 0, 0))
    assert play(script, VirtualMemory("1000GiB")).completed
    memory = VirtualMemory(1000 * GiB - 1)
    outcome = play(script, memory)
    assert (outcome.completed, outcome.steps, memory.stats().live_buffers) == (False, 1, 0)


def test_a_resources_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        play(churn(), mf.BucketPool(VirtualMemory(), rounding=lambda nbytes: nbytes // 0))


def test_an_uninitialised_resource_is_refused():
    with pytest.raises(TypeError, match="must call super"):
        play(churn(), type("Forgetful", (mf.Pool,), {"__init__": lambda self: None})())


def test_the_smallest_capacity_fits():
    script = churn()
    for result in rank_pools(script):
        assert script.peak_bytes <= result.smallest_capacity_bytes <= result.peak_reserved_bytes
        assert play(script, POOL_TYPES[result.pool](VirtualMemory(result.smallest_capacity_bytes))).completed


def test_a_pool_that_never_splits_reserves_more_than_it_needs():
    script = script_from((0, 1, 6 * MiB, 0), (1, 1, 0, 0), (0, 1, 4 * MiB, 0))
    results = {result.pool: result for result in rank_pools(script)}
    figures = {name: (one.peak_reserved_bytes, one.smallest_capacity_bytes) for name, one in results.items()}
    assert figures["pool"] == (6 * MiB, 6 * MiB)
    assert figures["bucket,rounding=page"] == (10 * MiB, 6 * MiB)
    assert figures["bucket,rounding=power2"] == (12 * MiB, pytest.approx(8 * MiB, rel=0.005))


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)


def test_the_command_ranks_every_pool_for_each_resource(fragmented):
    first, second = json.loads(replay(fragmented, "--json").stdout)["resources"]
    assert (first["peak_used_bytes"], first["events"], second["resource"]) == (16 * MiB, 32, "host")
    assert {pool["pool"] for pool in first["pools"]} == set(POOL_TYPES)
    assert first["pools"][0]["ranks"]["smallest_capacity_bytes"] == 1
    assert "virtual" not in replay(fragmented, "--resource", "host").stdout


def test_names_stay_text_in_the_table(fragmented):
    fragmented.write_bytes(fragmented.read_bytes().replace(b"virtual:0", b"[/b]\x1b:ok:"))
    assert "[/b]\ufffd:ok: device" in replay(fragmented).stdout


def test_the_command_reports_bad_input_plainly(log, tmp_path):
    assert "the largest was for 8 GiB" in replay(log).stdout
    (tmp_path / "bare.csv").write_text("Thread,Time,Action,Pointer,Size,Stream\n")
    for arguments, cause in (
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "bare.csv"], "no events"),
        ([log, "--resource", "pinned"], "the resources are: RMM log"),
    ):
        result = replay(*arguments)
        assert (result.exit_code, cause in result.stderr) == (1, True)


def test_host_memory_is_replayed_with_the_host_pools_rules(cpu, tmp_path):
    with mf.Recorder(mf.Pool(mf.HostMemory()), tmp_path / "host.trace") as recorder:
        for nbytes in range(48 << 20, 129 << 20, 8 << 20):
            recorder.allocate(nbytes).close()
    (history,) = read_trace(recorder.path).histories
    peaks = {
        result.pool: result.peak_reserved_bytes for result in rank_pools(script_of(history), history.kind)
    }
    assert peaks["pool"] == recorder.stats().peak_reserved_bytes
