"""Questions about Arrow's types."""

from typing import Any

import numpy as np
import pyarrow as pa

_PLAIN = [np.dtype(code) for code in ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]]
_TIMES = [pa.date32(), pa.date64(), pa.time32("s"), pa.time64("ns"), pa.timestamp("s"), pa.duration("s")]
# The types of which each value is one NumPy number, by their ids.
NUMBER_DTYPES: dict[int, np.dtype[Any]] = {pa.from_numpy_dtype(dtype).id: dtype for dtype in _PLAIN} | {
    kind.id: np.dtype(f"i{kind.byte_width}") for kind in _TIMES
}
_BYTE = np.dtype(np.uint8)


def storage_of(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_plain_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        kind
    )


def is_number(kind: Any) -> bool:
    """Booleans, dates and times count."""
    return bool(pa.types.is_primitive(kind)) and not pa.types.is_interval(kind)


def dtype_of(kind: Any) -> np.dtype[Any]:
    """What the values of a fixed-width type are held as. Dates and times are integers; booleans are bits."""
    return NUMBER_DTYPES.get(kind.id, _BYTE)
