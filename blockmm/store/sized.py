"""Makes `len()` work on a stored result's zarr arrays, as it does on the arrays of a result in memory.

This is a module of its own so that zarr, which is slow to import, is imported only when it is needed.
"""

from typing import Any

import zarr


class SizedArray(zarr.Array):  # type: ignore[type-arg,unused-ignore]
    """A zarr array with a length."""

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Stay true as any zarr array is. Python would otherwise go by the length."""
        return True


def with_length(array: Any) -> SizedArray:
    """Return a `SizedArray` that shares all the state of a zarr array."""
    # The constructor is bypassed, since its arguments are no stable part of zarr's interface.
    sized = object.__new__(SizedArray)
    vars(sized).update(vars(array))
    return sized
