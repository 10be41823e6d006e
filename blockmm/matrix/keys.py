"""Turn what a user writes between a matrix's brackets into positions along each side."""

from typing import Any

import numpy as np

from blockmm.matrix.selection import Positions, positions_of


def positions_for(key: Any, length: int) -> Positions:
    """Return the positions that a key selects from a side of this length."""
    if isinstance(key, slice) and key.step in (None, 1):
        selected = range(length)[key]
        return range(selected.start, max(selected.start, selected.stop))
    return positions_of(np.arange(length)[key])
