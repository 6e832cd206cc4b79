"""Questions about Arrow's types."""

from typing import Any

import numpy as np
import pyarrow as pa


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
    if pa.types.is_boolean(kind) or not is_number(kind):
        return np.dtype(np.uint8)
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}")
