from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

# The compact protocol's types. A field's key is its number times 16, plus its type.
cdef enum:
    STOP = 0
    TRUE = 1
    FALSE = 2
    BYTE = 3
    I16 = 4
    I32 = 5
    I64 = 6
    DOUBLE = 7
    BINARY = 8
    LIST = 9
    SET = 10
    MAP = 11
    STRUCT = 12
    UUID = 13
    FIELD = 16

cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end
    bint ran_out
    bint failed

cdef uint8_t _byte(Cursor* cursor) noexcept nogil
cdef uint64_t _varint(Cursor* cursor) noexcept nogil
cdef void _pass_over(Cursor* cursor, uint64_t nbytes) noexcept nogil
cdef int32_t read_i32(Cursor* cursor) noexcept nogil
cdef int64_t read_i64(Cursor* cursor) noexcept nogil
cdef int next_key(Cursor* cursor, int previous) noexcept nogil
cdef int64_t read_length(Cursor* cursor, int* element) noexcept nogil
cdef void _skip(Cursor* cursor, int kind, int depth) noexcept nogil
cdef void _skip_elements(Cursor* cursor, int64_t count, int first, int second, int depth) noexcept nogil
cdef void skip_field(Cursor* cursor, int key) noexcept nogil
