"""The `progress=` option."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from memferry.files.moving import Advance

ProgressOption = bool | Callable[[int, int], object] | None

_SILENT = nullcontext()


def reporting(option: ProgressOption, name: str, total_bytes: int) -> AbstractContextManager[Advance | None]:
    """A function to tell of each further number of bytes. The total is reported only if all went well."""
    return _SILENT if option is None or option is False else _reporting(option, name, total_bytes)


@contextmanager
def _reporting(option: ProgressOption, name: str, total_bytes: int) -> Iterator[Advance]:
    if option is True:
        with _bar(name, total_bytes) as show, _reporting(show, name, total_bytes) as advance:
            yield advance
    elif callable(option):
        done_bytes = 0

        def add(nbytes: int) -> None:
            nonlocal done_bytes
            done_bytes += nbytes
            if done_bytes < total_bytes:
                option(done_bytes, total_bytes)

        add(0)
        yield add
        option(total_bytes, total_bytes)
    else:
        raise TypeError(
            f"progress must be True or a function of the bytes done and the total, not {option!r}"
        )


@contextmanager
def _bar(name: str, total_bytes: int) -> Iterator[Callable[[int, int], object]]:
    from rich import console, markup, progress

    columns = (progress.BarColumn(), progress.DownloadColumn(True), progress.TransferSpeedColumn())
    with progress.Progress(
        "{task.description}", *columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True)
    ) as bar:
        task = bar.add_task(markup.escape(os.path.basename(name.rstrip("/"))), total=total_bytes)
        yield lambda done_bytes, _: bar.update(task, completed=done_bytes)
