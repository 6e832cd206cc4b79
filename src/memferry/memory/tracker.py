"""Which buffers are live, and who allocated them."""

import threading
from collections import Counter
from dataclasses import dataclass

import cython
from cython.cimports.memferry.backends.base import OK, RAISED

from memferry.memory import hooks
from memferry.memory.adaptors import Adaptor
from memferry.memory.callers import Site, calling_site
from memferry.memory.resource import Resource
from memferry.sizes import format_size


@dataclass(frozen=True)
class Allocation:
    """A live buffer."""

    ptr: int
    nbytes: int
    site: Site
    thread: str
    stream_id: int | None


@cython.no_gc_clear
@cython.cclass
class Tracker(Adaptor):
    """Remembers each live buffer and the Python line that allocated it."""

    _live: dict[int, Allocation]

    def __init__(self, upstream: Resource) -> None:
        self.wrap(upstream)
        self._live = {}

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        status = Adaptor.take(self, block, stream)
        if status == OK:
            with cython.gil:
                status = self._note(block, stream)
        return status

    def _note(self, block: cython.pointer, stream: cython.pointer) -> int:
        try:
            thread, stream_id = threading.current_thread().name, stream.id if stream else None
            self._live[block.address] = Allocation(
                block.address, block.nbytes, calling_site(), thread, stream_id
            )
        except BaseException as error:  # Ctrl-C
            Adaptor.give(self, block, stream)
            hooks.keep(error)
            return RAISED
        return OK

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        with cython.gil:
            self._live.pop(block.address, None)
        Adaptor.give(self, block, stream)

    def live(self) -> list[Allocation]:
        """The buffers that have not come back, the oldest first."""
        return list(self._live.values())

    def report(self) -> str:
        """The live bytes for each line of the program, the most first."""
        nbytes, buffers = Counter[Site](), Counter[Site]()
        for allocation in self.live():
            nbytes[allocation.site] += allocation.nbytes
            buffers[allocation.site] += 1
        lines = [f"{format_size(size):>11} {buffers[site]:>9}  {site}" for site, size in nbytes.most_common()]
        return "\n".join([f"{'live':>11} {'buffers':>9}  allocated at", *lines])
