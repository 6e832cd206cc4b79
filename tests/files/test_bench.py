import json

from typer.testing import CliRunner

from memferry.cli.bench import measure
from memferry.cli.main import app


def test_the_benchmark_covers_every_case(cpu, monkeypatch):
    monkeypatch.setattr(measure, "ROUND_S", 0.001)
    result = CliRunner().invoke(
        app, ["bench", "files", "--largest", "100KiB", "--json"], catch_exceptions=False
    )
    rows = json.loads(result.stdout)["rows"]
    against = {row["against"].split(",")[0] for row in rows}
    assert against >= {"link", "limit", "np.load", "parallel read", "parallel write", "save_file", "to_host"}
    assert any("safetensors" in name for name in against)
    assert all(row["ours"] > 0 and row["theirs"] > 0 for row in rows)
