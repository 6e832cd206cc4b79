"""Reading arrays from a pyarrow file system: many ranges at once, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from memferry.arrays.view import View
from memferry.files.moving import Advance, copy_views, view_of
from memferry.files.sources import Source
from memferry.sizes import MiB

REQUEST_BYTES = 8 * MiB
REQUESTS_AT_ONCE = 12
LONGEST_GAP_BYTES = MiB  # unwanted bytes that take less time than another request


@dataclass
class Request:
    file: Source
    start: int
    end: int
    pairs: list[tuple[View, View]]

    def fetch(self) -> bytes:
        return self.file.read(self.start, self.end - self.start, "the bytes that were to be read")

    def takes(self, source: View) -> bool:
        near = self.end <= source.low <= self.end + LONGEST_GAP_BYTES
        return source.file is self.file and near and source.high - self.start <= REQUEST_BYTES


def download(targets: list[View], sources: list[View], progress: Advance | None) -> None:
    """Block until each source, a view of a remote file, is in its target."""
    pending: deque[tuple[Request, Callable[[], bytes]]] = deque()
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "memferry-fetch")
    try:
        for request in _requests(targets, sources):
            if len(pending) == REQUESTS_AT_ONCE:
                _land(*pending.popleft(), progress)
            pending.append((request, _start(pool, request)))
        while pending:
            _land(*pending.popleft(), progress)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _start(pool: ThreadPoolExecutor, request: Request) -> Callable[[], bytes]:
    try:
        return pool.submit(request.fetch).result
    except RuntimeError:  # executors take no work once the main thread has ended
        return request.fetch


def _land(request: Request, fetched: Callable[[], bytes], progress: Advance | None) -> None:
    data = view_of(np.frombuffer(fetched(), np.uint8), "a response")
    shift = data.address - request.start
    sources = [data.part(shift + far.address, far.shape, far.strides, far.dtype) for _, far in request.pairs]
    copy_views([target for target, _ in request.pairs], sources)
    if progress is not None:
        progress(sum(source.nbytes for source in sources))


def _requests(targets: list[View], sources: list[View]) -> Iterator[Request]:
    request = None
    for pair in sorted(zip(targets, sources, strict=True), key=lambda pair: (pair[1].file.name, pair[1].low)):
        for target, source in _stretches(*pair):
            if request is None or not request.takes(source):
                if request is not None:
                    yield request
                request = Request(source.file, source.low, source.low, [])
            request.pairs.append((target, source))
            request.end = source.high
    if request is not None:
        yield request


def _stretches(target: View, source: View) -> Iterator[tuple[View, View]]:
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
