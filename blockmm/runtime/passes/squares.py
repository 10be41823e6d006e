"""Sum the squares of a band's entries on the host, so that an SVD's total variance takes no further read."""

import numpy as np

from blockmm.kernels.panels import PanelTransform
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import cut

# So many entries stay in the cache, and a dot product of this length loses little to rounding.
_ENTRIES_AT_ONCE = 1 << 16


def sum_of_squares(band: Array, transform: PanelTransform | None, dtype: DType) -> float:
    """Return the sum of the squared magnitudes of a band's entries, in `dtype` and after any `transform`."""
    # Go along the rows as they are stored.
    if band.strides[0] < band.strides[1]:
        band = band.T
        transform = transform.T if transform else None
    total = 0.0
    with np.errstate(all="ignore"):
        for rows in cut(range(len(band)), max(1, _ENTRIES_AT_ONCE // band.shape[1])):
            lines = slice(rows.start, rows.stop)
            if transform:
                values = np.empty(band[lines].shape, dtype)
                transform.of_lines(lines)[0].apply(band[lines], values)
            else:
                values = band[lines].astype(dtype, copy=False)
            total += float(np.vdot(values, values).real)
    return total
