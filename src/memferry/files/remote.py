"""Reading arrays from a pyarrow file system: many ranges at once, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import numpy as np

from memferry.arrays.view import View
from memferry.files.moving import Advance, copy_views, view_of
from memferry.files.requests import REQUEST_BYTES, Request, joined
from memferry.sizes import MiB
from memferry.system.crews import Crew, Task

Pair = tuple[View, View]  # a target and its source

REQUESTS_AT_ONCE = 12
LONGEST_GAP_BYTES = MiB  # unwanted bytes that take less time than another request


def download(targets: list[View], sources: list[View], progress: Advance | None) -> None:
    """Block until each source, a view of a remote file, is in its target."""
    pending: deque[tuple[Request[Pair], Task[bytes]]] = deque()
    crew = Crew(REQUESTS_AT_ONCE, "memferry-fetch")
    try:
        for request in _requests(targets, sources):
            if len(pending) == REQUESTS_AT_ONCE:
                _land(*pending.popleft(), progress)
            pending.append((request, _start(crew, request)))
        while pending:
            _land(*pending.popleft(), progress)
    finally:
        crew.dismiss(wait=False)
        for _, task in pending:
            task.cancel()


def _start(crew: Crew, request: Request[Pair]) -> Task[bytes]:
    file = request.parts[0][1].file
    fetch = partial(file.read, request.start, request.end - request.start, "the bytes that were to be read")
    return crew.start(fetch)


def _land(request: Request[Pair], fetched: Task[bytes], progress: Advance | None) -> None:
    data = view_of(np.frombuffer(fetched.result(), np.uint8), "a response")
    shift = data.address - request.start
    sources = [data.part(shift + far.address, far.shape, far.strides, far.dtype) for _, far in request.parts]
    copy_views([target for target, _ in request.parts], sources)
    if progress is not None:
        progress(sum(source.nbytes for source in sources))


def _requests(targets: list[View], sources: list[View]) -> Iterator[Request[Pair]]:
    pairs = sorted(zip(targets, sources, strict=True), key=lambda pair: (pair[1].file.name, pair[1].low))
    for _, in_one_file in groupby(pairs, lambda pair: pair[1].file):
        spans = ((part[1].low, part[1].high, part) for pair in in_one_file for part in _stretches(*pair))
        yield from joined(spans, LONGEST_GAP_BYTES)


def _stretches(target: View, source: View) -> Iterator[Pair]:
    """A pair, cut to the size of a request if its ends are laid out alike."""
    if not source.nbytes:
        return
    if source.nbytes <= REQUEST_BYTES or not target.is_laid_out_like(source):
        yield target, source
        return
    step = max(REQUEST_BYTES // source.itemsize, 1) * source.itemsize
    for start in range(0, source.nbytes, step):
        shape = (min(step, source.nbytes - start) // source.itemsize,)
        yield (
            target.part(target.address + start, shape, None, target.dtype),
            source.part(source.address + start, shape, None, source.dtype),
        )
