"""The pool: it takes slabs from its upstream, splits them for requests and merges what comes back."""

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.memferry.backends.base import AT_CAP, DEVICE, NO_MEMORY, OK, RAISED, StreamRef
from cython.cimports.memferry.memory import captures, ranges, slabs
from cython.cimports.memferry.memory.allocator import ALIGNMENT, Block
from cython.cimports.memferry.memory.arenas import LARGE, SMALL, Arena, bytes_in
from cython.cimports.memferry.memory.neighbours import SHARED_ALIGNMENT, is_shared
from cython.cimports.memferry.memory.ranges import BEST, QUICK, THOROUGH, Range, Search, require
from cython.cimports.memferry.memory.slabs import Slab
from cython.cimports.memferry.system import native
from cython.cimports.memferry.system.threads import back_off, now_ns, release_gil, restore_gil

from memferry.memory import hooks
from memferry.memory.arenas import Arenas
from memferry.memory.resource import Resource
from memferry.memory.stats import Stats
from memferry.sizes import LARGEST, MiB, Size

SLAB_STEP_BYTES = cython.declare(cython.size_t, 2 << 20)  # a huge page, and the driver's granularity
SPARE_ARENAS = cython.declare(cython.int, 16)
FENCE_NS = cython.declare(int64_t, 50_000)  # ample for an idle device to pass a fence
TRIM_PATIENCE_NS = cython.declare(int64_t, 100_000_000)
FOREVER_NS = cython.declare(int64_t, 1 << 62)


@cython.no_gc_clear
@cython.cclass
class Pool(Resource):
    """Keeps memory from `upstream` for reuse, in stream order. Allocating and freeing take constant time.

    It reserves `initial_bytes` at once and never more than `max_bytes`. Slabs with no live buffer go back
    upstream while they hold more than `max_idle_bytes`, on top of the initial bytes.
    """

    slab_bytes: int  # if set, slabs have this size wherever the upstream grants it
    _busy: cython.struct
    _idle: cython.struct
    _initial_bytes: int
    _carved_bytes: int
    _promised_bytes: int  # being fetched, and so counted against the cap
    _unlocked_callers: int
    _arena_limit: int

    def __init__(
        self,
        upstream: Resource,
        *,
        max_bytes: Size | None = None,
        initial_bytes: Size = 0,
        max_idle_bytes: Size | None = None,
    ) -> None:
        # First, as `wrap` shows the pool to other threads' `trim` and `memory_summary`.
        if isinstance(upstream, Resource) and not self.placed:
            self._arenas = Arenas(cython.cast(Resource, upstream).backend)
        self.wrap(upstream)
        self.pads, self.reclaims = True, False
        self._arena_limit = SPARE_ARENAS
        self._max_bytes = LARGEST if max_bytes is None else self.size_of(max_bytes)
        self._max_idle_bytes = LARGEST if max_idle_bytes is None else self.size_of(max_idle_bytes)
        # Larger requests get slabs of their own. Device slabs are cheap to trade, so there they are finer.
        self._large_bytes = 2 * MiB if self.memory_kind == DEVICE else 32 * MiB
        self._shared_slab_bytes = 8 * MiB if self.memory_kind == DEVICE else 64 * MiB
        if self.memory_kind == DEVICE and self.backend.most_allocations:
            # Enough sharing that the device's memory runs out before its allocations do.
            self._large_bytes = max(
                self._large_bytes, 2 * self.backend.total_bytes // self.backend.most_allocations
            )
            self._shared_slab_bytes = max(64 * MiB, self._large_bytes)
        initial = self.size_of(initial_bytes)
        if initial > self._max_bytes:
            raise ValueError(f"initial_bytes ({initial:,}) is more than max_bytes ({self._max_bytes:,})")
        self.slab_bytes = min(native.round_up(initial, ALIGNMENT), self._max_bytes // ALIGNMENT * ALIGNMENT)
        if self.slab_bytes:
            with self.allocate(self.slab_bytes):
                self._busy.oldest.initial = True
                self._initial_bytes, self.slab_bytes = self.slab_bytes, 0
            self.tally.peak_bytes = self.tally.total_buffers = 0

    def __dealloc__(self) -> None:
        # Every buffer holds its pool, so all slabs are idle by now.
        if self._arenas is not None and native.Py_IsInitialized():
            native.lock(cython.address(self.mutex))
            self._shed(True, True)
            native.unlock(cython.address(self.mutex))

    @property
    def max_bytes(self) -> int | None:
        """The cap on reserved memory."""
        return None if self._max_bytes == LARGEST else self._max_bytes

    @property
    def max_idle_bytes(self) -> int | None:
        """The idle memory beyond which slabs go back upstream."""
        return None if self._max_idle_bytes == LARGEST else self._max_idle_bytes

    def slab_of(self, block: cython.pointer) -> Block:
        return cython.cast(cython.pointer[Slab], cython.cast(cython.pointer[Range], block.token).slab).block

    def size_for(self, nbytes: cython.pointer) -> int:
        """Change a request's size to that of the range that serves it."""
        nbytes[0] = native.round_up(nbytes[0], ALIGNMENT)
        if nbytes[0] % SHARED_ALIGNMENT and self.memory_kind == DEVICE and is_shared():
            nbytes[0] = native.round_up(nbytes[0], SHARED_ALIGNMENT)
        return OK

    def slab_size_for(self, nbytes: int, held_bytes: int) -> int:
        if self.slab_bytes:
            return max(nbytes, self.slab_bytes)
        if nbytes <= self._large_bytes:
            nbytes = max(nbytes, min(held_bytes // 8, self._shared_slab_bytes, self._max_idle_bytes // 4))
        return native.round_up(nbytes, SLAB_STEP_BYTES)

    def size_class_of(self, nbytes: int) -> int:
        return LARGE if nbytes > self._large_bytes else SMALL

    def make_way(self, arena: cython.pointer, slab_bytes: int) -> int:
        """Release idle slabs before fetching one. The mutex may be dropped meanwhile.

        A device pool trades its smallest idle slabs for the new one rather than reach a new peak. A
        training that repeats its steps soon has a set of slabs that needs no more trading.
        """
        while (
            self.memory_kind == DEVICE
            and self.tally.reserved_bytes + slab_bytes > self.tally.peak_reserved_bytes
        ):
            smallest = cython.cast(cython.pointer[Slab], cython.NULL)
            slab = self._idle.oldest
            while slab:
                if (not smallest or slab.block.nbytes < smallest.block.nbytes) and self._is_at_hand(
                    slab, arena
                ):
                    smallest = slab
                    if slab.block.nbytes <= SLAB_STEP_BYTES:
                        break
                slab = slab.next
            if not smallest or not self._release(smallest):
                break
        return OK

    def _is_at_hand(self, slab: cython.pointer, arena: cython.pointer) -> bool:
        """Whether an idle slab waits for no other stream."""
        item = slab.first
        while item and (item.list.holder == arena or item.list.holder == self._arenas.clean):
            item = item.after
        return not item and not slab.initial

    def take(self, block: cython.pointer, stream: cython.pointer) -> int:
        nbytes = cython.declare(cython.size_t, block.nbytes)
        status = self.size_for(cython.address(nbytes))
        if status:
            return status
        if self._arenas.count > self._arena_limit and stream and stream.owner:
            with cython.gil:
                self._forget_streams()
        native.lock(cython.address(self.mutex))
        if bytes_in(self._arenas.parked) and self._holds_too_much():
            self._await_parked(FENCE_NS)
            self._shed(False)
        arena = self._arenas.of(stream)
        item = self._find(arena, nbytes, BEST if nbytes > self._large_bytes else QUICK)
        if not item:
            status = self._search(arena, nbytes, stream, cython.address(item))
        if status == OK:
            ranges.carve(item, nbytes)
            slab = cython.cast(cython.pointer[Slab], item.slab)
            if not slab.live_ranges:
                slabs.unlink(cython.address(self._idle), slab)
                slabs.append(cython.address(self._busy), slab)
            slab.live_ranges += 1
            self._carved_bytes += item.nbytes
            self.count_taken(block.nbytes)
            block.address = item.start
            block.token = item
        native.unlock(cython.address(self.mutex))
        return status

    def give(self, block: cython.pointer, stream: cython.pointer) -> None:
        item = cython.cast(cython.pointer[Range], block.token)
        slab = cython.cast(cython.pointer[Slab], item.slab)
        native.lock(cython.address(self.mutex))
        self.count_given(block.nbytes)
        self._carved_bytes -= item.nbytes
        arena = self._arenas.parked if block.untracked else self._arenas.of(stream)
        ranges.release(cython.address(arena.recent[slab.size_class]), item)
        slab.live_ranges -= 1
        if not slab.live_ranges:
            slabs.unlink(cython.address(self._busy), slab)
            slabs.append(cython.address(self._idle), slab)
            # A slab that can never be kept goes first, instead of pushing all the others out.
            if slab.block.nbytes > self._max_idle_bytes and not slab.initial:
                self._release(slab)
        if self._holds_too_much():
            self._shed(False)
            if block.untracked:
                self._shed_parked()
        native.unlock(cython.address(self.mutex))

    def _step_out(self) -> None:
        """Drop the mutex around a call that may block or need the GIL. Arenas stay valid meanwhile."""
        self._unlocked_callers += 1
        native.unlock(cython.address(self.mutex))

    def _step_in(self) -> None:
        native.lock(cython.address(self.mutex))
        self._unlocked_callers -= 1

    def _find(self, arena: cython.pointer, nbytes: int, search: Search) -> cython.pointer:
        item = self._arenas.find(arena, nbytes, LARGE, search) if nbytes > self._large_bytes else cython.NULL
        # A much smaller block would strand the rest of an idle slab that is a good part of the device.
        if (
            item
            and self.memory_kind == DEVICE
            and item.nbytes > max(2 * nbytes, self.backend.total_bytes // 16)
        ):
            item = item if cython.cast(cython.pointer[Slab], item.slab).live_ranges else cython.NULL
        return item if item else self._arenas.find(arena, nbytes, SMALL, search)

    def _find_anywhere(self, arena: cython.pointer, nbytes: int) -> cython.pointer:
        item = ranges.find(cython.address(arena.recent[SMALL]), nbytes, THOROUGH)
        return item if item else ranges.find(cython.address(arena.recent[LARGE]), nbytes, THOROUGH)

    def _search(
        self, arena: cython.pointer, nbytes: int, stream: cython.pointer, found: cython.pointer
    ) -> int:
        """The slow path, from the cheapest remedy to the dearest."""
        self._arenas.settle(arena)
        found[0] = self._find(arena, nbytes, THOROUGH if nbytes > self._large_bytes else QUICK)
        if not found[0] and bytes_in(self._arenas.parked) >= nbytes:
            # A busy device gets a fraction of the time that growing would take.
            self._await_parked(min(FENCE_NS + nbytes // 256, 5_000_000))
            found[0] = self._find(arena, nbytes, THOROUGH)
        if found[0]:
            return OK
        status = self._grow(arena, nbytes, stream, found)
        if status not in (NO_MEMORY, AT_CAP):
            return status
        # PyTorch's hook, whose streams have no owner, can neither run Python nor pass on its exceptions.
        interruptible = cython.declare(cython.bint, not stream or stream.owner != cython.NULL)
        if not stream:
            if self._await_parked(FOREVER_NS, interruptible):
                return RAISED
            found[0] = self._find_anywhere(self._arenas.clean, nbytes)
        elif (
            self._arenas.free_bytes() >= nbytes
            and self._may_fence()
            and self._arenas.take_over(arena, stream)
        ):
            found[0] = self._find_anywhere(arena, nbytes)
        if found[0]:
            return OK
        if nbytes > self._max_bytes:
            return status
        if self._await_parked(FOREVER_NS, interruptible):
            return RAISED
        self._shed(True)
        return self._grow(arena, nbytes, stream, found)

    def _grow(self, arena: cython.pointer, nbytes: int, stream: cython.pointer, found: cython.pointer) -> int:
        wanted = self.slab_size_for(nbytes, self.tally.reserved_bytes)
        status = self.make_way(arena, wanted) if self._idle.nbytes else OK
        if status:
            return status
        held_bytes = self.tally.reserved_bytes + self._promised_bytes
        room = (self._max_bytes - min(held_bytes, self._max_bytes)) // ALIGNMENT * ALIGNMENT
        if room < nbytes:
            return AT_CAP
        size_class = self.size_class_of(0 if self.slab_bytes else nbytes)
        status = self._add_slab(arena, min(wanted, room), size_class, stream, found)
        if status in (NO_MEMORY, AT_CAP) and wanted > nbytes:
            return self._add_slab(arena, nbytes, size_class, stream, found)
        return status

    def _add_slab(
        self,
        arena: cython.pointer,
        nbytes: int,
        size_class: int,
        stream: cython.pointer,
        found: cython.pointer,
    ) -> int:
        slab = cython.cast(cython.pointer[Slab], calloc(1, cython.sizeof(Slab)))
        item = ranges.create(0, nbytes, slab)
        status = cython.declare(cython.int, NO_MEMORY)
        if slab and item:
            slab.block.nbytes = nbytes
            self._promised_bytes += nbytes
            self._step_out()
            status = self.upstream.take(cython.address(slab.block), stream)
            self._step_in()
            self._promised_bytes -= nbytes
        if status:
            free(slab)
            free(item)
            return status
        item.start = slab.block.address
        slab.first = item
        slab.size_class = size_class
        self.count_reserved(nbytes)
        slabs.append(cython.address(self._idle), slab)
        ranges.insert(cython.address(arena.recent[size_class]), item)
        found[0] = item
        return OK

    def _may_fence(self) -> bool:
        """False if a fence for the parked ranges would break a graph capture. The mutex may be dropped."""
        if not bytes_in(self._arenas.parked):
            return True
        self._step_out()
        capturing = captures.is_under_way(self.device)
        self._step_in()
        return not capturing

    def _await_parked(self, patience_ns: int, interruptible: bool = False) -> int:
        """Fence the parked ranges, and wait at most so long for them to become clean.

        RAISED if it is `interruptible`, the caller holds the GIL and a signal's handler has raised.
        """
        status = cython.declare(cython.int, OK)
        may_fence = self._may_fence()
        started_ns = now_ns()
        # One fence for what an earlier call marked, and one for the rest.
        for _ in range(2):
            if may_fence:
                self._arenas.fence_parked()
            while not self._arenas.collect_parked():
                waited_ns = now_ns() - started_ns
                if waited_ns >= patience_ns:
                    return OK
                self._step_out()
                gil = release_gil() if waited_ns > FENCE_NS else cython.NULL
                back_off(started_ns)
                restore_gil(gil)
                if gil and interruptible:
                    with cython.gil:
                        status = self._run_signal_handlers()
                self._step_in()
                if status:
                    return status
        return OK

    def _run_signal_handlers(self) -> int:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            hooks.keep_interruption(error)
            return RAISED
        return OK

    def _holds_too_much(self) -> bool:
        return self._idle.nbytes > self._max_idle_bytes + self._initial_bytes

    def _shed_parked(self) -> None:
        """Libraries that share the device cannot ask for parked slabs, so those do not wait for a request."""
        is_stranded = cython.declare(cython.bint, bytes_in(self._arenas.parked) > self._max_idle_bytes)
        if is_stranded and self.memory_kind == DEVICE and is_shared() and self._may_fence():
            self._shed(False, True)

    def _shed(self, everything: bool, parked_too: bool = False) -> int:
        """Release idle slabs, the longest idle first."""
        released_bytes = cython.declare(cython.size_t, 0)
        slab = self._idle.oldest
        while slab and (everything or self._holds_too_much()):
            nbytes = slab.block.nbytes
            if (everything or not slab.initial) and self._release(slab, parked_too):
                released_bytes += nbytes
                slab = self._idle.oldest  # the list may have changed while the mutex was dropped
            else:
                slab = slab.next
        return released_bytes

    def _release(self, slab: cython.pointer, parked_too: bool = False) -> bool:
        """Give an idle slab back, behind the streams that used it. False if that has to wait.

        With `parked_too`, the upstream sets the fence that parked ranges need.
        """
        carrier = cython.declare(StreamRef)
        order = cython.declare(cython.pointer[StreamRef], cython.NULL)
        if self.memory_kind == DEVICE:
            carrier = self.backend.quiet
            order = cython.address(carrier)
        block = cython.declare(Block, slab.block)
        item = slab.first
        while item:
            arena = cython.cast(cython.pointer[Arena], item.list.holder)
            if arena == self._arenas.parked:
                if not parked_too:
                    return False
                block.untracked = True
            elif arena != self._arenas.clean and self.backend.gather(order, cython.address(arena.stream)):
                return False
            item = item.after
        while slab.first:
            item = slab.first
            slab.first = item.after
            ranges.remove(item)
            free(item)
        slabs.unlink(cython.address(self._idle), slab)
        if slab.initial:
            self._initial_bytes = 0
        free(slab)
        self.tally.reserved_bytes -= block.nbytes
        self._step_out()
        self.upstream.give(cython.address(block), order)
        self._step_in()
        return True

    def _forget_streams(self) -> None:
        """Let go of the streams that have nothing left in the pool, so that they can be destroyed."""
        chain = cython.declare(cython.pointer[Arena], cython.NULL)
        native.lock(cython.address(self.mutex))
        if not self._unlocked_callers:
            self._arenas.settle(cython.NULL)
            chain = self._arenas.detach_empty()
            self._arena_limit = 2 * self._arenas.count + SPARE_ARENAS
        native.unlock(cython.address(self.mutex))
        self._arenas.discard(chain)

    def trim(self) -> int:
        """Give every slab with no live buffer back upstream. Returns the bytes that were released."""
        self.check_placed()
        native.lock(cython.address(self.mutex))
        self._await_parked(TRIM_PATIENCE_NS)
        released_bytes = self._shed(True)
        native.unlock(cython.address(self.mutex))
        self._forget_streams()
        self.upstream.trim()
        return released_bytes

    def stats(self) -> Stats:
        """The pool's numbers now."""
        self.check_placed()
        native.lock(cython.address(self.mutex))
        tally = self.tally
        free_bytes = self._arenas.free_bytes()
        largest_gap_bytes = self._arenas.largest_gap()
        native.unlock(cython.address(self.mutex))
        return Stats(**cython.cast(dict, tally), free_bytes=free_bytes, largest_gap_bytes=largest_gap_bytes)

    def audit(self) -> None:
        """Recount everything from scratch, slowly. Raises AssertionError if the bookkeeping is off."""
        self.check_placed()
        native.lock(cython.address(self.mutex))
        try:
            busy = slabs.recount(cython.address(self._busy))
            idle = slabs.recount(cython.address(self._idle))
            require(not busy.idle_slabs and not idle.live_ranges, "a slab's list")
            reserved_bytes = self._busy.nbytes + self._idle.nbytes
            require(reserved_bytes == self.tally.reserved_bytes <= self._max_bytes, "the reserved bytes")
            require(self.tally.used_bytes <= busy.carved_bytes == self._carved_bytes, "the used bytes")
            require(busy.live_ranges == self.tally.live_buffers, "the number of live buffers")
            require(self._arenas.recount() == reserved_bytes - busy.carved_bytes, "the free bytes")
        finally:
            native.unlock(cython.address(self.mutex))
