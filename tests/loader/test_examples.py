import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loader_support import EXAMPLES, torchrun


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def figures(name, finished):
    assert finished.returncode == 0, finished.stderr
    return [float(number) for number in re.findall(rf"{name} ([\d.]+)", finished.stdout)]


@pytest.mark.parametrize("example", ["train.py", "with_jax.py", "with_lightning.py"])
def test_the_digits_are_learned_from_a_sorted_file(example):
    assert figures("accuracy", run(example))[-1] > 84


def test_training_on_a_named_file(tmp_path):
    sizes = np.random.default_rng(0).standard_normal(500)
    table = {
        "size": pa.array(sizes, mask=sizes > 2.5),
        "note": ["x"] * 500,
        "kind": np.where(sizes > 0, "big", "small"),
    }
    pq.write_table(pa.table(table), tmp_path / "é things.parquet")
    assert figures("accuracy", run("train.py", tmp_path / "é things.parquet"))[0] > 90


def test_clicks_are_learned():
    losses = figures("loss", run("click_through.py"))
    assert losses[-1] < 0.55 < 0.65 < losses[0]


def test_ddp_resumes_to_the_same_weights(tmp_path):
    whole = torchrun(2, EXAMPLES / "ddp.py", tmp_path / "whole")
    assert "epoch 1" in torchrun(2, EXAMPLES / "ddp.py", tmp_path / "parts", 31)
    assert torchrun(2, EXAMPLES / "ddp.py", tmp_path / "parts") == whole
    assert "epoch 4" in whole
