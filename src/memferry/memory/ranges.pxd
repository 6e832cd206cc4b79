from libc.stdint cimport uint32_t, uint64_t, uintptr_t

cdef enum:
    LEVELS = 64
    STEP_BITS = 5
    STEPS = 32

cdef enum Search:
    QUICK       # constant time; may miss a range that is under 3% larger
    BEST        # the closest of a bounded number of candidates
    THOROUGH
    EXACT

cdef struct FreeList

cdef struct Range:
    uintptr_t start
    size_t nbytes
    Range* before          # the neighbours in the same slab
    Range* after
    FreeList* list         # NULL while in use
    Range* previous_free
    Range* next_free
    void* slab

cdef struct FreeList:
    size_t nbytes
    uint64_t levels_used
    uint32_t steps_used[LEVELS]
    Range* bins[LEVELS * STEPS]
    void* holder

cdef int _bin_of(size_t nbytes) noexcept nogil
cdef Range* _first_from(FreeList* free, int bin) noexcept nogil
cdef Range* _closest(Range* item, size_t nbytes) noexcept nogil
cdef void insert(FreeList* free, Range* item) noexcept nogil
cdef void remove(Range* item) noexcept nogil
cdef Range* find(FreeList* free, size_t nbytes, Search search) noexcept nogil
cdef Range* create(uintptr_t start, size_t nbytes, void* slab) noexcept nogil
cdef void carve(Range* item, size_t nbytes) noexcept nogil
cdef void _absorb_next(Range* item) noexcept nogil
cdef void release(FreeList* free, Range* item) noexcept nogil
cdef void move_all(FreeList* target, FreeList* source) noexcept nogil
cdef size_t largest(FreeList* free) noexcept nogil
cdef size_t recount(FreeList* free) except? 0
cdef int require(bint holds, str subject) except -1
