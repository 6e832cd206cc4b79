import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import memferry as mf
from memferry.cli.bench import beside, measure
from memferry.cli.bench.pooling import cases as pooling
from memferry.cli.main import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "round_trip.py"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "ROUND_S", 0.002)
    monkeypatch.setattr(beside, "WINDOW_S", 0.02)


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_info(device):
    facts = json.loads(run("info", "--json").stdout)
    assert facts["default_device"] == device.name
    assert facts["resources"]["device"] == "Pool(DriverPool(), max_idle_bytes=256 MiB)"
    has_gpu = mf.devices()[0].kind == "cuda"
    assert any("No CUDA device" in reason for reason in facts["slower_paths"]) != has_gpu
    assert "(default)" in run("info").stdout


@pytest.mark.parametrize(
    ("command", "case"), [("transfers", "Download 64 KiB"), ("alloc", "Allocate and free")]
)
def test_benchmarks_compare_with_a_peer(cpu, command, case):
    result = run("bench", command, "--largest", "64KiB", "--json")
    rows = json.loads(result.stdout)["rows"]
    assert any(row["case"].startswith(case) and row["against"] == "NumPy" for row in rows)
    assert all(row["ours"] > 0 and row["ratio"] > 0 for row in rows)
    assert "[1/" in result.stderr


def test_the_sweep_compares_each_kind_of_call(cpu):
    rows = json.loads(run("bench", "sweep", "--largest", "256KiB", "--json").stdout)["rows"]
    calls = {row["case"].split()[0].rstrip(",") for row in rows}
    assert calls >= {"to_device", "to_host", "copy", "zeros", "load", "save", "read_parquet", "prefetch"}
    assert all(row["ours"] > 0 and row["theirs"] > 0 for row in rows)


def test_priming_covers_every_workload_and_size(cpu):
    rows = json.loads(run("bench", "priming", "--largest", "64KiB", "--json").stdout)["rows"]
    assert {row["workload"] for row in rows} == {"few large", "many small", "mixed", "mixed, in 8 processes"}
    assert {row["prime_bytes"] >> 16 for row in rows} == {0, 1, 8, 32}
    assert all(row["second_round_s"] > 0 and not row["out_of_memory"] for row in rows)


def test_pooling_trains_to_the_same_loss_with_every_pool(cpu, monkeypatch):
    monkeypatch.setattr(pooling, "BATCHES", 2)
    result = run("bench", "pooling")
    assert (result.exit_code, result.stdout.count("unpooled")) == (0, 8)


def test_a_benchmark_prints_a_table(cpu):
    assert "Upload 4 KiB" in run("bench", "transfers", "--largest", "4KiB", "--only", "upload").stdout


def test_a_benchmark_notices_wrong_bytes(cpu, monkeypatch):
    to_device = mf.to_device
    monkeypatch.setattr(mf, "to_device", lambda data, *rest, **options: to_device(~data, *rest, **options))
    result = run("bench", "transfers", "--largest", "4KiB", "--only", "upload")
    assert (result.exit_code, "differ" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--device=tpu", "no device"),
        ("--largest=big", "as a size"),
        ("--largest=0", "at least"),
        ("--only=?", "cases are"),
    ],
)
def test_bad_options(cpu, option, cause):
    result = run("bench", "transfers", option)
    assert (result.exit_code, cause in result.stderr) == (1, True)


def run_example(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)


def test_the_example_moves_its_sample_data():
    assert "digits: Array(shape=(1797, 8, 8)" in run_example().stdout


def test_the_example_moves_a_named_file(tmp_path):
    (tmp_path / "é empty").touch()
    with (tmp_path / "big endian.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(np.arange(12, dtype=">i4").reshape(3, 4)))
    assert "0 bytes went" in run_example(tmp_path / "é empty").stdout
    assert "48 bytes went" in run_example(tmp_path / "big endian.NPY").stdout
    assert run_example(tmp_path / "missing").stderr.startswith("error: ")


@pytest.mark.parametrize("command", [["pooling"], ["loader", "--only", "prefetch", "--largest", "1KiB"]])
def test_a_benchmark_of_pytorch_refuses_a_vulkan_device(vulkan, command):
    assert "needs PyTorch, which cannot use vulkan:0" in run("bench", *command).stderr
