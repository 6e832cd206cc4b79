import itertools
import os
import sys

import pytest
from typer.testing import CliRunner

from memferry.cli.bench.sharing import cases as sharing
from memferry.cli.bench.sharing.programs import every_order
from memferry.cli.bench.sharing.turns import run_in_turns
from memferry.cli.main import app


def test_it_needs_a_gpu():
    result = CliRunner().invoke(app, ["bench", "sharing", "--device", "cpu"])
    assert (result.exit_code, "needs a CUDA device" in result.output) == (1, True)


def test_its_programs_run_with_the_libraries_that_there_are(cpu, monkeypatch):
    monkeypatch.setenv("MEMFERRY_CPU_CAPACITY", "1GiB")
    report = sharing.run_program(cpu, "threads", ["default"], seconds=0.5)["default"]
    assert (report["libraries"], report["arrays"] > 0, report["spoilt"]) == (["memferry"], True, 0)
    monkeypatch.setenv("MEMFERRY_CPU_CAPACITY", "16MiB")
    report = sharing.run_program(cpu, "relay", ["pool"])["pool"]
    assert (report["steps"], report["failure"]) == (1, None)


@pytest.mark.parametrize("names", ["a", "abcd", "abcde"])
def test_the_relay_has_every_order(names):
    turns = "".join(every_order(list(names)))
    assert all("".join(order) in turns for order in itertools.permutations(names))


def test_the_allocators_of_several_processes_are_compared():
    def run(program, arrangements):
        return {"pool": {"empty": {"pool": 1, "rmm": 4}}, "frugal": {"empty": {"frugal": 0.5}}}

    assert [(row.ratio, row.met) for row in sharing.allocation(run)] == [(0.5, False), (4, True)]


def test_programs_take_turns_once_all_have_started(tmp_path):
    code = """
import sys
from memferry.cli.bench.sharing.turns import report, take_turn
log = open(sys.argv[2], "ab", buffering=0)
log.write(b".")
for letter in sys.argv[1]:
    take_turn()
    print("noise", end="")
    log.write(letter.encode())
report(len(sys.argv[1]))
"""
    commands = {letters: [sys.executable, "-c", code, letters, tmp_path / "log"] for letters in ("ace", "bd")}
    assert run_in_turns(commands, os.environ) == {"ace": 3, "bd": 2}
    assert (tmp_path / "log").read_text() == "..abcde"


def test_a_crash_is_a_result(cpu, capsys):
    def case(run):
        yield run("relay", ["default"], no_such_option=1)

    (outcome,) = sharing._reporting(
        "relay", case, lambda *words, **options: sharing.run_program(cpu, *words, **options)
    )
    assert (outcome.met, "no_such_option" in outcome.cells()[1]) == (False, True)
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("loss", [1.0, 1.0000001])
def test_a_training_must_have_the_same_losses(loss):
    def run(program, arrangements):
        losses = {name: [1.0 if name == "unshared" else loss] for name in arrangements}
        return {name: {"model": {"losses": losses[name], "eager": 1.0, "graph": 1.0}} for name in losses}

    verdicts = [row.met for row in sharing.training(run) if row.case.endswith("losses")]
    assert verdicts == [loss == 1.0] * 2
