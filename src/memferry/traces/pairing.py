"""Matching each free with its allocation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

UNPAIRED = -1


def partners(is_free: NDArray[np.bool_], addresses: NDArray[Any]) -> NDArray[np.intp]:
    """For each allocation the index of its free, and the other way round; UNPAIRED if it has none."""
    order = np.argsort(addresses, kind="stable")
    earlier, later = order[:-1], order[1:]
    paired = (addresses[earlier] == addresses[later]) & ~is_free[earlier] & is_free[later]
    partner = np.full(len(order), UNPAIRED, np.intp)
    partner[earlier[paired]], partner[later[paired]] = later[paired], earlier[paired]
    return partner
