"""Events for a back end that keeps its streams on the host.

Such a stream numbers its operations with rising tickets and is never freed, so a stream and a ticket make
an event that stays valid for ever.
"""

import cython
from cython.cimports.libc.stdint import uintptr_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.backends.base import NO_MEMORY, NOT_READY, OK, UNSUPPORTED
from cython.cimports.memferry.backends.marks import Mark
from cython.cimports.memferry.system.threads import back_off, now_ns

from memferry.backends.base import Backend


class MarkingBackend(Backend):
    """Subclasses define the first three methods."""

    def mark(self, stream: int) -> Mark:
        """The point behind what `stream` holds now. It means the same to every device of this kind."""
        return Mark(stream, 0)

    def query_mark(self, mark: Mark) -> int:
        """OK if its stream has passed it, else NOT_READY."""
        return UNSUPPORTED

    def wait_mark(self, stream: int, mark: Mark) -> int:
        """Hold later work on `stream` until the mark has been passed."""
        return UNSUPPORTED

    def query_stream(self, stream: int) -> int:
        return self.query_mark(self.mark(stream))

    def synchronize(self, stream: int) -> int:
        mark, started_ns = self.mark(stream), now_ns()
        while True:
            status = self.query_mark(mark)
            if status != NOT_READY:
                return status
            back_off(started_ns)

    def create_event(self, event: cython.pointer) -> int:
        event[0] = cython.cast(uintptr_t, calloc(1, cython.sizeof(Mark)))
        return OK if event[0] else NO_MEMORY

    def destroy_event(self, event: int) -> int:
        free(cython.cast(cython.p_void, event))
        return OK

    def record(self, event: int, stream: int) -> int:
        cython.cast(cython.pointer[Mark], event)[0] = self.mark(stream)
        return OK

    def query_event(self, event: int) -> int:
        return self.query_mark(cython.cast(cython.pointer[Mark], event)[0])

    def wait_event(self, stream: int, event: int) -> int:
        return self.wait_mark(stream, cython.cast(cython.pointer[Mark], event)[0])
