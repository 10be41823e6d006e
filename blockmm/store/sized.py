"""A zarr array that has a length, as the same member of a result in memory has."""

from typing import Any

import zarr


class SizedArray(zarr.Array):  # type: ignore[type-arg,unused-ignore]
    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True


def with_length(array: Any) -> SizedArray:
    sized = object.__new__(SizedArray)
    vars(sized).update(vars(array))
    return sized
