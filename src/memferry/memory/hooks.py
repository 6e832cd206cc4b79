"""Carrying an exception from a user's function out through compiled code, which passes on only a status."""

import threading

_thread = threading.local()


def keep(error: BaseException) -> None:
    _thread.error = error


def take_kept() -> BaseException:
    return vars(_thread).pop("error")
