"""Free ranges of integers, found, split and merged in constant time (two-level segregated fit).

A bin holds the sizes that share their highest bit (the level) and the five bits after it (the step). Two
bitmaps tell which bins are not empty. Ranges merge only within a slab and within one free list.
"""

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.stdlib import free as free_node
from cython.cimports.libc.stdlib import malloc
from cython.cimports.memferry.memory.ranges import BEST, EXACT, LEVELS, QUICK, STEP_BITS, STEPS, Range, Search
from cython.cimports.memferry.system.native import leading_zeros, trailing_zeros


def _bin_of(nbytes: int) -> int:
    """Sizes are at least STEPS."""
    level = 63 - leading_zeros(nbytes)
    return level * STEPS + (nbytes >> (level - STEP_BITS)) % STEPS


def _first_from(free: cython.pointer, bin: int) -> cython.pointer:
    """A range from the first bin, `bin` or above, that has one."""
    level = cython.declare(cython.int, bin // STEPS)
    steps = cython.declare(uint32_t, free.steps_used[level] >> (bin % STEPS) << (bin % STEPS))
    if not steps:
        levels = cython.declare(uint64_t, free.levels_used >> (level + 1) << (level + 1))
        if not levels:
            return cython.NULL
        level = trailing_zeros(levels)
        steps = free.steps_used[level]
    return free.bins[level * STEPS + trailing_zeros(steps)]


def _closest(item: cython.pointer, nbytes: int) -> cython.pointer:
    """Among equals the lowest wins: a fixed order fills the same slabs each time and leaves the rest idle."""
    best = cython.declare(cython.pointer[Range], cython.NULL)
    for _ in range(16):
        if not item:
            break
        if item.nbytes >= nbytes and (
            not best or item.nbytes < best.nbytes or (item.nbytes == best.nbytes and item.start < best.start)
        ):
            best = item
        item = item.next_free
    return best


def insert(free: cython.pointer, item: cython.pointer) -> None:
    bin = _bin_of(item.nbytes)
    item.list = free
    item.previous_free = cython.NULL
    item.next_free = free.bins[bin]
    if item.next_free:
        item.next_free.previous_free = item
    free.bins[bin] = item
    free.steps_used[bin // STEPS] |= cython.cast(uint32_t, 1) << (bin % STEPS)
    free.levels_used |= cython.cast(uint64_t, 1) << (bin // STEPS)
    free.nbytes += item.nbytes


def remove(item: cython.pointer) -> None:
    free = item.list
    item.list = cython.NULL
    free.nbytes -= item.nbytes
    if item.next_free:
        item.next_free.previous_free = item.previous_free
    if item.previous_free:
        item.previous_free.next_free = item.next_free
        return
    bin = _bin_of(item.nbytes)
    free.bins[bin] = item.next_free
    if not item.next_free:
        free.steps_used[bin // STEPS] &= ~(cython.cast(uint32_t, 1) << (bin % STEPS))
        if not free.steps_used[bin // STEPS]:
            free.levels_used &= ~(cython.cast(uint64_t, 1) << (bin // STEPS))


def find(free: cython.pointer, nbytes: int, search: Search) -> cython.pointer:
    """A range of at least `nbytes` or, for an EXACT search, of just that size. NULL if there is none."""
    if free.nbytes < nbytes:
        return cython.NULL
    bin = _bin_of(nbytes)
    item = free.bins[bin]
    if search == BEST:
        item = _closest(item, nbytes)
        return item if item else _closest(_first_from(free, bin + 1), nbytes)
    while search != QUICK and item and (item.nbytes != nbytes if search == EXACT else item.nbytes < nbytes):
        item = item.next_free
    return item if search == EXACT or (item and item.nbytes >= nbytes) else _first_from(free, bin + 1)


def create(start: int, nbytes: int, slab: cython.p_void) -> cython.pointer:
    """A range in use, with no neighbours, or NULL."""
    item = cython.cast(cython.pointer[Range], malloc(cython.sizeof(Range)))
    if item:
        item.start = start
        item.nbytes = nbytes
        item.before = item.after = cython.NULL
        item.list = cython.NULL
        item.slab = slab
    return item


def carve(item: cython.pointer, nbytes: int) -> None:
    """Take a free range into use, leaving what it has beyond `nbytes` in its list."""
    free = item.list
    remove(item)
    rest = (
        create(item.start + nbytes, item.nbytes - nbytes, item.slab) if item.nbytes > nbytes else cython.NULL
    )
    if rest:
        item.nbytes = nbytes
        rest.before = item
        rest.after = item.after
        if rest.after:
            rest.after.before = rest
        item.after = rest
        insert(free, rest)


def _absorb_next(item: cython.pointer) -> None:
    absorbed = item.after
    item.nbytes += absorbed.nbytes
    item.after = absorbed.after
    if item.after:
        item.after.before = item
    free_node(absorbed)


def release(free: cython.pointer, item: cython.pointer) -> None:
    """Put a range into a list, merged with the neighbours that are there. A slab keeps its first node."""
    if item.after and item.after.list == free:
        remove(item.after)
        _absorb_next(item)
    if item.before and item.before.list == free:
        item = item.before
        remove(item)
        _absorb_next(item)
    insert(free, item)


def move_all(target: cython.pointer, source: cython.pointer) -> None:
    while source.nbytes:
        item = _first_from(source, 0)
        remove(item)
        release(target, item)


def largest(free: cython.pointer) -> int:
    nbytes = cython.declare(cython.size_t, 0)
    if free.levels_used:
        level = 63 - leading_zeros(free.levels_used)
        item = free.bins[level * STEPS + 63 - leading_zeros(free.steps_used[level])]
        while item:
            nbytes = max(nbytes, item.nbytes)
            item = item.next_free
    return nbytes


def recount(free: cython.pointer) -> int:
    """The bytes in a list, counted bin by bin. Raises AssertionError if its bookkeeping is off."""
    nbytes = cython.declare(cython.size_t, 0)
    for bin in range(LEVELS * STEPS):
        item = free.bins[bin]
        require(
            ((free.steps_used[bin // STEPS] >> (bin % STEPS)) & 1) == (item != cython.NULL), "a step's bit"
        )
        require(
            ((free.levels_used >> (bin // STEPS)) & 1) == (free.steps_used[bin // STEPS] != 0),
            "a level's bit",
        )
        while item:
            require(item.list == free and _bin_of(item.nbytes) == bin, "a range's bin")
            require(not item.next_free or item.next_free.previous_free == item, "a bin's links")
            require(not item.after or item.after.list != free, "merging")
            nbytes += item.nbytes
            item = item.next_free
    require(nbytes == free.nbytes, "a free list's total")
    return nbytes


def require(holds: bool, subject: str) -> int:
    if not holds:
        raise AssertionError(f"the pool's audit found {subject} wrong")
    return 0
