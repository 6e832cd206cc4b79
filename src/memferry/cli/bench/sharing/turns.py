"""Processes that start side by side, as imports are slow, and take turns at what needs the GPU to itself."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import memferry as mf

WAITING, REPORTING = "waiting for a turn", "report: "


class Failure(mf.Error):
    """A program ended badly, or not at all."""


def take_turn() -> None:
    """For a program: return when all others wait or have ended. The turn lasts until the next call."""
    print(f"\n{WAITING}", flush=True)
    if not sys.stdin.readline():
        sys.exit("the benchmark has ended")


def report(findings: Any) -> None:
    print(f"\n{REPORTING}{json.dumps(findings)}", flush=True)


def run_in_turns(commands: Mapping[str, list[str]], environment: Mapping[str, str]) -> dict[str, Any]:
    """What each command reports. Turns go round in the order of `commands`."""
    reports: dict[str, Any] = {}
    processes: dict[str, Any] = {}

    def comes_to_wait(name: str) -> bool:
        for line in processes[name].stdout:
            if line.strip() == WAITING:
                return True
            if line.startswith(REPORTING):
                reports[name] = json.loads(line.removeprefix(REPORTING))
        processes[name].wait()
        return False

    def give_turn(name: str) -> bool:
        if processes[name].poll() is None:
            print(file=processes[name].stdin, flush=True)
        return comes_to_wait(name)

    with ExitStack() as stack:
        logs = {
            name: stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for name in commands
        }
        for name, command in commands.items():
            pipe = subprocess.PIPE
            processes[name] = stack.enter_context(
                subprocess.Popen(
                    command, env=environment, text=True, stdin=pipe, stdout=pipe, stderr=logs[name]
                )
            )
            stack.callback(processes[name].kill)
        waiting = list(filter(comes_to_wait, commands))
        while waiting:
            waiting = list(filter(give_turn, waiting))
        for name, process in processes.items():
            if process.returncode:
                logs[name].seek(0)
                raise Failure(f"{name} ended with {process.returncode}:\n{logs[name].read()[-6000:]}")
    return reports
