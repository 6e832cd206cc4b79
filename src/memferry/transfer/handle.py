"""The handle of a transfer that is under way."""

import os
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import cython
from cython.cimports.memferry.arrays import trees
from cython.cimports.memferry.transfer.conductor import let_go
from cython.cimports.memferry.transfer.job import FINISHED

from memferry.arrays.frameworks.base import Framework
from memferry.arrays.view import View
from memferry.backends.device import Stream, foreign_handle
from memferry.errors import Error
from memferry.transfer.job import Job


def new_transfer(jobs: list[Job], result: Any, made: list[View], framework: Framework | None) -> "Transfer":
    """`made` are the arrays in `result` that the transfer allocated."""
    transfer = cython.declare(Transfer, Transfer.__new__(Transfer))
    transfer._jobs, transfer._result, transfer._made = jobs, result, made
    if made and framework is not None and framework.wraps_late:
        transfer._late_wrapper = framework
    return transfer


def transfer_of(future: Any) -> "Transfer":
    """The handle of work that a thread does, given its `concurrent.futures.Future`. No stream takes part."""
    transfer = new_transfer([], None, [], None)
    transfer._future, transfer._process = future, os.getpid()
    return transfer


class Transfer:
    """A copy that is under way. Leave both ends unchanged until it is done.

    It keeps both ends alive and lets go of the source when it completes, whether or not it is waited for.
    Threads may share it.
    """

    _jobs: list[Job]
    _result: Any
    _future: Any
    _process: int  # whose thread completes the future
    _made: list[View]
    _late_wrapper: Framework | None
    _handed_over: bool

    def __init__(self) -> None:
        raise TypeError("a Transfer comes from mf.copy(), or from a call with wait=False")

    def __repr__(self) -> str:
        return f"<Transfer, {'done' if self.done() else 'under way'}>"

    def done(self) -> bool:
        """Whether the transfer has completed or failed. This never blocks."""
        job = cython.declare(Job)
        for job in self._jobs:
            if not job.is_finished():
                return False
            let_go(job)
        return self._future is None or self._future.done()

    def result(self) -> Any:
        """Block until the bytes are there, and return the result: the new arrays, or the target."""
        return self.wait()

    def wait(self, stream: Any = None) -> Any:
        """Return the result, ready for later work on `stream`. With no stream, block as `result` does.

        With a stream, only the device waits.
        """
        if self._future is not None:
            return self._own_future().result()
        job = cython.declare(Job)
        consumer = cython.declare(Stream, None)
        if isinstance(stream, Stream):
            consumer = stream
        elif stream is not None and self._jobs:
            consumer = cython.cast(Job, self._jobs[0]).cargo.device.as_stream(stream)
        elif stream is not None and self._made and cython.cast(View, self._made[0]).device is not None:
            consumer = cython.cast(View, self._made[0]).device.as_stream(stream)
        elif stream is not None:
            foreign_handle(stream)  # nothing is left to wait for, but a wrong argument is still wrong
        if consumer is not None:
            consumer.refuse_capture()
        # JAX takes a host array as it is now.
        must_block = consumer is None or (
            self._late_wrapper is not None and cython.cast(View, self._made[0]).device is None
        )
        for job in self._jobs:
            if must_block:
                job.drive(FINISHED)
                let_go(job)
            else:
                job.join(consumer)
        self.hand_over(consumer)
        if self._late_wrapper is not None:
            self._result, self._late_wrapper = finish_tree(self._result, self._late_wrapper), None
        return self._result

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        loop = asyncio.get_running_loop()
        if self._future is not None:
            yield from asyncio.wrap_future(self._own_future())
        for job in self._jobs:
            finished = loop.create_future()
            callback = partial(_wake, loop, finished)
            if cython.cast(Job, job).callbacks is not None:
                cython.cast(Job, job).callbacks.append(callback)
                yield from finished
        return self.result()

    def _own_future(self) -> Any:
        if self._process != os.getpid() and not self._future.done():
            raise Error("cannot wait for a save of the parent process: its thread did not survive the fork")
        return self._future

    def hand_over(self, stream: Stream | None) -> int:
        if hand_over(self._made, stream, not self._handed_over):
            self._handed_over = True
        return 0


def hand_over(made: list[View], stream: Stream | None, first: bool) -> bool:
    """Note that new device arrays will be used on `stream`, or on their framework's current one.

    False if the stream is of another device.
    """
    view = cython.declare(View)
    framework = cython.declare(Framework, None)
    consumer = cython.declare(Stream, stream)
    for view in made:
        if view.device is not None:
            is_known = view.framework is framework and consumer.device is view.device
            framework = cython.cast(Framework, view.framework)
            if stream is None and not is_known:
                consumer = framework.current_stream(view.device)
            if consumer.device is not view.device:
                return False
            framework.hand_over(view, consumer, first)
    return True


def finish_tree(tree: Any, framework: Framework) -> Any:
    views: list[View] = []
    skeleton = trees.flatten(tree, views)
    return trees.rebuild(skeleton, iter([framework.finish(view.owner) for view in views]))


def _wake(loop: Any, future: Any) -> None:
    with suppress(RuntimeError):  # the loop has been closed
        loop.call_soon_threadsafe(lambda: future.done() or future.set_result(None))
