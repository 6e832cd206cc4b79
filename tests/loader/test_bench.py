import json

import pytest
from typer.testing import CliRunner

from memferry.cli.bench import measure
from memferry.cli.bench.loader import table
from memferry.cli.main import app


@pytest.fixture
def bench(cpu, monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "ROUND_S", 0.002)
    monkeypatch.setattr(table, "GROUP_ROWS", 100)
    command = ["bench", "loader", "--largest", "128KiB", "--json"]
    return lambda *options: CliRunner().invoke(app, [*command, *options], catch_exceptions=False)


def test_every_case_gives_a_comparison(bench):
    rows = json.loads(bench().stdout)["rows"]
    assert {row["against"] for row in rows} >= {
        "iter_batches",
        "tuned pyarrow",
        "data on the device",
        "limit",
    }
    assert all(row["ours"] > 0 and row["ratio"] > 0 for row in rows)


def test_wrong_rows_are_noticed(bench, monkeypatch):
    monkeypatch.setitem(table.COLUMNS, "dense", table.DENSE[::-1])
    result = bench("--only", "epoch")
    assert (result.exit_code, "differ" in result.stderr) == (1, True)
