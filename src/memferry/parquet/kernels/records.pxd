from libc.stdint cimport int64_t

# The tables that the host gives the kernels. Places in a wave are offsets from its base or its scratch.

cdef struct PageRecord:
    int64_t column
    int64_t group
    int64_t group_start        # the group's first row, among all that are read
    int64_t group_rows
    int64_t mask               # a bit for each row of the group that is kept, or -1 for all
    int64_t is_last            # of its column
    int64_t count              # of values, nulls and empty lists
    int64_t encoding
    int64_t stored_width
    int64_t value_level
    int64_t slot_level
    int64_t levels             # of a V2 page
    int64_t repetition_bytes   # -1 in a V1 page, whose body starts with its levels
    int64_t definition_bytes
    int64_t body
    int64_t body_bytes
    int64_t dictionary
    int64_t dictionary_count
    int64_t level_scratch
    int64_t value_scratch
    # The kernels fill in the rest.
    int64_t values_start       # in the body; -1 if the levels are damaged
    int64_t present            # values that are not null
    int64_t rows               # three counts,
    int64_t kept_rows
    int64_t kept_slots
    int64_t first_row          # and their sums over the column's earlier pages
    int64_t first_kept_row
    int64_t first_kept_slot

# A compressed stretch of a page.
cdef struct BlockRecord:
    int64_t source
    int64_t source_bytes
    int64_t target
    int64_t target_bytes
    int64_t block_column
    int64_t block_group

# A slot is a row or, in a column of lists, an element.
cdef struct ColumnRecord:
    int64_t data               # addresses, or 0
    int64_t slot_validity
    int64_t offsets
    int64_t list_validity
    int64_t width
    int64_t offset_width
    int64_t list_size
    int64_t row_capacity
    int64_t slot_capacity
    # The kernels fill in the rest.
    int64_t total_rows         # the page's three counts, summed so far
    int64_t total_kept_rows
    int64_t total_kept_slots
    int64_t null_slots
    int64_t null_lists
    int64_t fault              # the row group times 256, plus the place in FAULTS
