"""The tables that the kernels read, as rows of 64-bit integers. loops.pxd has them as structures."""

# A column of numbers. `size` is in bytes, and 0 for bits. `fill` has the target's bits. `bias` is added to a
# converted integer. `fault` is set if the target cannot hold a value.
COLUMN_FIELDS = ("values", "validity", "kind", "size", "converts", "fill", "bias", "fault")
# A batch of a list column. `runs` has each row's start and end, as addresses divided by the item size.
BATCH_FIELDS = ("runs", "rows", "offsets", "total", "values")

SIGNED, UNSIGNED, FLOAT, BRAIN_FLOAT = range(4)

BLOCK = 512  # the rows or cells that one program takes
RUN_ROWS = 32  # the lists that one program copies
