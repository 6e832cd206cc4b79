"""The cases of `memferry bench sharing`. An allocator is chosen once, so each run is a process of its own."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import memferry as mf
from memferry.cli.bench.measure import Case, Result, Row
from memferry.cli.bench.sharing.turns import Failure, run_in_turns
from memferry.sharing.jax import ALLOCATOR, PREALLOCATE

# The arrangements, as `programs` names them and as a user would write them.
CALLS = {
    "unshared": "unshared",
    "default": "share()",
    "pool": "share(torch='pool')",
    "stack": "share(Pool, torch='pool')",
}
PATIENCE_S = 300

Runner = Callable[..., Any]


@dataclass(frozen=True)
class Outcome:
    """A case that passes or fails."""

    COLUMNS: ClassVar[tuple[str, ...]] = Row.COLUMNS
    CAPTION: ClassVar[str] = Row.CAPTION

    case: str
    outcome: str
    met: bool

    def cells(self) -> list[str]:
        return [
            self.case,
            self.outcome.replace("[", r"\["),
            "",
            "",
            "",
            "[green]met" if self.met else "[red]missed",
        ]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def run_program(
    device: mf.Device, program: str, arrangements: Sequence[str], **options: Any
) -> dict[str, Any]:
    """What a function of `programs` returns under each arrangement. It sees `device` alone."""
    environment = {name: value for name, value in os.environ.items() if name not in (ALLOCATOR, PREALLOCATE)}
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    chosen = visible.split(",")[device.index] if visible else str(device.index)
    environment["CUDA_VISIBLE_DEVICES"] = chosen if device.kind == "cuda" else ""
    command = [sys.executable, "-X", "faulthandler", "-m", "memferry.cli.bench.sharing.programs"]
    patience_s = options.pop("patience_s", PATIENCE_S) + options.get("seconds", 0)
    commands = {name: [*command, json.dumps([program, name, patience_s, options])] for name in arrangements}
    return run_in_turns(commands, environment)


def cases(device: mf.Device, seconds: float) -> dict[str, Case]:
    if device.kind != "cuda" or not all(map(importlib.util.find_spec, ("torch", "cupy"))):
        raise ValueError("this benchmark needs a CUDA device, and memferry's [torch] and [cupy] extras")
    found: dict[str, Callable[[Runner], Iterator[Result]]] = {
        "relay and threads": partial(relay_and_threads, seconds=seconds),
        "allocation": allocation,
        "training": training,
    }
    if importlib.util.find_spec("jax"):
        found["pipeline"] = pipeline
    return {
        name: partial(_reporting, name, case, partial(run_program, device)) for name, case in found.items()
    }


def _reporting(name: str, case: Callable[[Runner], Iterator[Result]], run: Runner) -> Iterator[Result]:
    """A crash is a result, and the other cases still run."""
    try:
        yield from case(run)
    except Failure as failure:
        print(failure, file=sys.stderr)
        yield Outcome(name, str(failure).strip().splitlines()[-1], False)


def relay(run: Runner) -> Iterator[Result]:
    for arrangement, report in run("relay", ["unshared", "default", "pool"]).items():
        case = f"Relay among {', '.join(report['libraries'])}, {CALLS[arrangement]}"
        outcome = report["failure"] or f"passes {report['steps']} steps"
        yield Outcome(case, outcome, bool(report["failure"]) == (arrangement == "unshared"))


def pipeline(run: Runner) -> Iterator[Result]:
    reports = run("pipeline", ["unshared", "frugal", "default", "pool"])
    plain, frugal = reports.pop("unshared"), reports.pop("frugal")
    for arrangement, ours in reports.items():
        case = f"Pipeline's peak, {CALLS[arrangement]}"
        if abs(ours["score"] - plain["score"]) > 1e-2 * abs(plain["score"]):
            raise Failure(f"the pipeline scores {ours['score']} when shared, and {plain['score']} when not")
        yield Row(case, "B", ours["peak_bytes"], "unshared", plain["peak_bytes"], 2)
        yield Row(case, "B", ours["peak_bytes"], "unshared, JAX not preallocating", frugal["peak_bytes"])


def training(run: Runner) -> Iterator[Result]:
    reports = run("training", ["unshared", "stack", "pool"])
    native = reports.pop("unshared")
    for arrangement, report in reports.items():
        for model, ours in report.items():
            case, same = f"Training {model}, {CALLS[arrangement]}", ours["losses"] == native[model]["losses"]
            yield Outcome(f"{case}, losses", "the same as native" if same else "differ from native", same)
            for phase in ("eager", "graph"):
                target = 1 / 1.02 if arrangement == "stack" else None
                yield Row(f"{case}, {phase} step", "s", ours[phase], "native", native[model][phase], target)


def allocation(run: Runner) -> Iterator[Result]:
    peers = ["frugal", "rmm"] if importlib.util.find_spec("rmm") else ["frugal"]
    times: dict[str, dict[str, float]] = {}
    for report in run("allocation", ["pool", "default", *peers]).values():
        for case, found in report.items():
            times.setdefault(case, {}).update(found)
    for case, found in times.items():
        own, target = found.pop("frugal"), 1 if "empty" in case else None
        rmm = found.pop("rmm", None)
        for arrangement, ours in found.items():
            yield Row(f"{case}, {CALLS[arrangement]}", "s", ours, "its own allocator", own, target)
            if rmm:
                yield Row(f"{case}, {CALLS[arrangement]}", "s", ours, "RMM's pool", rmm, 1.5)


def threads(run: Runner, seconds: float) -> Iterator[Result]:
    for arrangement, report in run("threads", ["default", "pool"], seconds=seconds).items():
        case = f"8 threads for {seconds:g} s in {', '.join(report['libraries'])}, {CALLS[arrangement]}"
        yield Outcome(case, f"{report['arrays']:,} arrays, {report['spoilt']} spoilt", not report["spoilt"])


def relay_and_threads(run: Runner, seconds: float) -> Iterator[Result]:
    """Neither is timed, and the threads need little memory, so they run side by side."""
    with ThreadPoolExecutor(1) as beside:
        threaded = beside.submit(lambda: list(_reporting("threads", partial(threads, seconds=seconds), run)))
        yield from _reporting("relay", relay, run)
        yield from threaded.result()
