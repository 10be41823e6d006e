"""Find out when floating-point values leave their type's range, with no pass over them where possible."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from blockmm.util.dtypes import Array, DType, double_of, is_exact


@contextmanager
def float_flags() -> Iterator[set[str]]:
    """Yield a set that gets "overflow" or "underflow" when NumPy's work in the context raises that flag."""
    raised: set[str] = set()
    with np.errstate(all="ignore", over="call", under="call", call=lambda flag, _: raised.add(flag)):
        yield raised


def is_in_range(number: complex, dtype: DType) -> bool:
    """Tell whether a number is 0, or has a magnitude at which a floating-point type keeps all its digits."""
    limits = np.finfo(dtype)
    return number == 0 or float(limits.tiny) <= abs(number) <= float(limits.max)


def all_finite(values: Array) -> bool:
    """Tell whether a matrix is free of NaN and Inf. Nearly always, that takes one pass and no temporary."""
    # A sum is finite only if its terms are. einsum has the quickest, and raises no warning if it overflows.
    return bool(np.isfinite(np.einsum("ij->", values)) or np.isfinite(values).all())


def scaled(values: Array, factor: complex, dtype: DType) -> tuple[Array, bool]:
    """Return `factor * values` in `dtype`, and whether a nonzero value has become 0.

    The values themselves are returned if nothing changes. The product is taken in double precision where
    rounding the factor or the values beforehand could take them out of range.
    """
    if factor == 1 and values.dtype == dtype:
        return values, False
    with float_flags() as flags:
        if factor == 1:
            result = values.astype(dtype)
        else:
            is_narrowed = values.dtype.kind in "fc" and not np.can_cast(values.dtype, dtype)
            fits = is_exact(dtype) or (is_in_range(factor, dtype) and not is_narrowed)
            working_dtype = dtype if fits else double_of(dtype)
            result = np.empty_like(values, dtype)
            np.multiply(values, factor, out=result, dtype=working_dtype, casting="unsafe")
    return result, "underflow" in flags and bool(np.count_nonzero(result) < np.count_nonzero(values))
