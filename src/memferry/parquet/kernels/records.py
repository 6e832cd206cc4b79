"""The names in the kernels' tables, taken from the structures that compiled code fills in."""

import cython
from cython.cimports.memferry.parquet.kernels.records import BlockRecord, ColumnRecord, PageRecord

_page = cython.declare(PageRecord)
_block = cython.declare(BlockRecord)
_column = cython.declare(ColumnRecord)

PAGE_FIELDS: tuple[str, ...] = tuple(cython.cast(dict, _page))
BLOCK_FIELDS: tuple[str, ...] = tuple(cython.cast(dict, _block))
COLUMN_FIELDS: tuple[str, ...] = tuple(cython.cast(dict, _column))

FAULTS = {
    "none": "",
    "rows": "its pages do not hold the rows that the footer claims",
    "list size": "a fixed-size list is null or has another length",
    "index": "a dictionary index is out of range",
    "values": "a page's values are damaged or cut short",
    "levels": "a page's levels are damaged or cut short",
    "compression": "a page does not decompress",
}
