"""Carrying an exception from a user's function out through compiled code, which passes on only a status."""

import threading

_INTERRUPTS = "_memferry_interrupts"

_thread = threading.local()


def keep(error: BaseException) -> None:
    _thread.error = error


def keep_interruption(error: BaseException) -> None:
    """For what a signal's handler has raised, which is no failure of the resource."""
    vars(error)[_INTERRUPTS] = True
    keep(error)


def is_interruption(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | SystemExit) or _INTERRUPTS in vars(error)


def take_kept() -> BaseException:
    return vars(_thread).pop("error")
