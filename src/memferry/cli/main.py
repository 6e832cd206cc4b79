"""Commands and their options."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import memferry as mf
from memferry.cli import info as information
from memferry.cli import traces
from memferry.cli.bench.alloc import cases as alloc_cases
from memferry.cli.bench.measure import Case
from memferry.cli.bench.pooling import cases as pooling_cases
from memferry.cli.bench.priming import cases as priming_cases
from memferry.cli.bench.report import run_cases
from memferry.cli.bench.transfers import cases as transfer_cases
from memferry.cli.bench.transfers import vulkan as vulkan_cases
from memferry.errors import import_extra
from memferry.sizes import KiB, parse_size

app = typer.Typer(
    help="Arrays on and off a GPU at the speed of the link.", no_args_is_help=True, add_completion=False
)
bench = typer.Typer(help="Time memferry beside the libraries that are installed.", no_args_is_help=True)
app.add_typer(bench, name="bench")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="Such as cuda:0, vulkan:0 or cpu:0.")]
Largest = Annotated[str, typer.Option(help="The size of the largest array. The targets are for 1GiB.")]
Only = Annotated[str, typer.Option(help="Run only the cases whose name contains this.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (mf.Error, ValueError, OSError, ImportError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error


def _run(
    cases: Callable[[mf.Device], Mapping[str, Case]], device: str | None, only: str, as_json: bool
) -> None:
    with _plain_errors():
        place = mf.device(device)
        run_cases(cases(place), place, only, as_json)


def _run_sized(
    cases: Callable[[mf.Device, int], Mapping[str, Case]],
    device: str | None,
    largest: str,
    only: str,
    as_json: bool,
) -> None:
    _run(lambda place: cases(place, _largest_bytes(largest, place)), device, only, as_json)


def _largest_bytes(largest: str, device: mf.Device) -> int:
    nbytes = parse_size(largest, device.total_bytes)
    if nbytes < KiB:
        raise ValueError("--largest must be at least 1KiB")
    return nbytes


@app.command()
def info(as_json: AsJson = False) -> None:
    """Show the devices, limits and pools in force, and why any faster path is unavailable."""
    with _plain_errors():
        facts = information.gather()
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
    else:
        information.show(facts)


@app.command()
def replay(trace: traces.TracePath, resource: traces.ResourceName = "", as_json: AsJson = False) -> None:
    """Run a trace against every pool type, with no GPU, and rank them."""
    with _plain_errors():
        traces.replay(trace, resource, as_json)


@app.command()
def report(trace: traces.TracePath, output: traces.Output = None, resource: traces.ResourceName = "") -> None:
    """Draw a trace: memory over time, and the layout and largest holders at the failure or the peak."""
    with _plain_errors():
        traces.report(trace, resource, output)


@bench.command()
def transfers(
    device: DeviceName = None, largest: Largest = "1GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time uploads and downloads, alone and beside other work."""
    _run_sized(_transfer_cases, device, largest, only, as_json)


def _transfer_cases(device: mf.Device, largest_bytes: int) -> Mapping[str, Case]:
    cases = vulkan_cases.cases if device.kind == "vulkan" else transfer_cases.cases
    return cases(device, largest_bytes)


@bench.command()
def parquet(
    device: DeviceName = None, largest: Largest = "2GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time read_parquet on files of many shapes and writers, beside pyarrow on a thread pool."""
    with _plain_errors():
        import_extra("pyarrow", "parquet")
    from memferry.cli.bench.parquet.cases import cases

    _run_sized(cases, device, largest, only, as_json)


@bench.command()
def alloc(
    device: DeviceName = None, largest: Largest = "1GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time allocating and freeing, pinning, waste, and NumPy on our pool."""
    _run_sized(alloc_cases.cases, device, largest, only, as_json)


@bench.command()
def loader(
    device: DeviceName = None, largest: Largest = "2GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time the Loader and prefetch, alone and feeding a training step."""
    with _plain_errors():
        import_extra("pyarrow", "parquet")
    from memferry.cli.bench.loader.cases import cases

    _run_sized(cases, device, largest, only, as_json)


@bench.command()
def priming(
    device: DeviceName = None, largest: Largest = "1GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time the driver's pool, primed with several sizes or not at all."""
    _run_sized(priming_cases.cases, device, largest, only, as_json)


@bench.command()
def files(
    device: DeviceName = None, largest: Largest = "4GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time loading and saving raw files and checkpoints, in the folder for temporary files."""
    from memferry.cli.bench.files.cases import cases

    _run_sized(cases, device, largest, only, as_json)


@bench.command()
def sharing(
    device: DeviceName = None,
    only: Only = "",
    seconds: Annotated[float, typer.Option(min=0, help="How long the threads allocate.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Run PyTorch, CuPy, Numba and JAX on one GPU, with and without mf.share()."""
    from memferry.cli.bench.sharing.cases import cases

    _run(partial(cases, seconds=seconds), device, only, as_json)


@bench.command()
def sweep(
    device: DeviceName = None, largest: Largest = "1GiB", only: Only = "", as_json: AsJson = False
) -> None:
    """Time every call on ordinary inputs, beside the same job done without memferry."""
    from memferry.cli.bench.sweep.cases import cases

    with tempfile.TemporaryDirectory() as folder:
        _run_sized(partial(cases, Path(folder)), device, largest, only, as_json)


@bench.command()
def pooling(device: DeviceName = None, as_json: AsJson = False) -> None:
    """Time a small PyTorch training with no pools, and with each kind."""
    _run(pooling_cases.cases, device, "", as_json)


@bench.command()
def soak(
    device: DeviceName = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long the threads work.")] = 300,
    threads: Annotated[int, typer.Option(min=1, help="How many work at once.")] = 4,
    seed: Annotated[int, typer.Option(min=0, help="It fixes each thread's choices, not their timing.")] = 0,
    largest: Annotated[str, typer.Option(help="The size of the largest array.")] = "80MiB",
    as_json: AsJson = False,
) -> None:
    """Allocate, transfer, save, load and run epochs at random. A wrong byte, growth or a hang fails it."""
    from memferry.cli.bench.soak.rounds import run_soak

    with _plain_errors():
        place = mf.device(device)
        run_soak(place, _largest_bytes(largest, place), seconds, threads, seed, as_json)
