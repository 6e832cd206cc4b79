"""A process's start, forks and end, and the limits that are put on it."""

import os
import signal
from pathlib import Path

import pytest
from operations import COMPLAINT

EXIT_RUNS = int(os.environ.get("EXIT_RUNS", 4))
EXIT_TIMEOUT_S = 100 + 10 * EXIT_RUNS
STATUS_BY_ENDING = (0, 3, 1, -signal.SIGINT)


def test_the_first_threads_and_streams_are_refused(program, relays):
    program("first_use", Path(relays.__file__).parent, MEMFERRY_DEFAULT_DEVICE="cpu:0")


@pytest.mark.timeout(EXIT_TIMEOUT_S + 20)
def test_exit_with_every_kind_of_work_in_flight(program, device):
    folder = program("leave_often", EXIT_RUNS, timeout_s=EXIT_TIMEOUT_S, MEMFERRY_DEFAULT_DEVICE=device.name)
    failures = []
    for seed in range(EXIT_RUNS):
        outcome, stderr = ((folder / str(seed) / name).read_text() for name in ("outcome", "stderr"))
        if outcome != f"status {STATUS_BY_ENDING[seed % 4]}, files whole" or COMPLAINT.search(stderr):
            failures.append(f"seed {seed}: {outcome}\n{stderr}")
    assert not failures, f"{len(failures)} of {EXIT_RUNS} runs failed, such as {failures[0]}"


@pytest.mark.parametrize("name", ["fork_while_busy", "spawn_while_busy", "one_cpu", "small_container"])
def test_everything_works_with(program, device, name):
    program(name, MEMFERRY_DEFAULT_DEVICE=device.name)


def test_a_forked_child_sees_what_was_queued_on_a_cpu_device(program):
    program("fork_after_queued_work", MEMFERRY_DEFAULT_DEVICE="cpu:0")
