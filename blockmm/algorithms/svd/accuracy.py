"""Decides in which type an SVD works, when it has converged, and which of its values deserve a warning.

The SVD finds eigenpairs of Aᴴ A, whose values are the squared singular values. A pass reads A once, to
multiply some vectors by it. A pair's residual is the norm of Aᴴ A v − λ v. A singular value's residual is the
bound that this gives on its error.
"""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from blockmm.algorithms.svd.krylov import Eigenpairs
from blockmm.errors import InputError, RangeError, log
from blockmm.kernels.gemm import OPERAND_ERROR, summed_in
from blockmm.options import Options
from blockmm.util.dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    double_of,
    is_exact,
    product_dtype,
    unit_roundoff,
)

# The rounding errors of one pass add up to at most about this many units of roundoff.
_MAX_ROUNDINGS_PER_PASS = 32
# Errors from rounding the operands mostly cancel. This share of the worst case is an estimate of the rest.
_USUAL_SHARE_OF_OPERAND_ERROR = 1 / 8
# A vector's entries err by about the tolerance, as a share of the largest. This multiple leaves a margin.
_TOLERANCES_IN_A_TIE = 4
_WIDEST_TIE = 0.25


class Accuracy(NamedTuple):
    """What an SVD is asked to reach, and what its arithmetic allows.

    The two errors are those of one pass of Aᴴ A, as shares of the largest squared singular value.
    """

    dtype: DType  # of the passes and the factors
    tolerance: float  # the residual to stop at, as a share of its value
    usual_error: float
    largest_error: float

    @classmethod
    def of(cls, stored: DType, tolerance: Any, options: Options) -> "Accuracy":
        """Check the user's `tol` and options for a matrix of the type `stored`, and fill in the defaults."""
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1):
            raise InputError(f"tol is {tolerance!r}: give a number between 0 and 1")
        dtype = _working_type(stored, options)
        rounding = unit_roundoff(dtype)
        # This is the relative error from rounding the operands to a reduced precision, such as bf16.
        operand_error = OPERAND_ERROR[options.precision]
        largest_error = _MAX_ROUNDINGS_PER_PASS * rounding + operand_error
        return cls(
            dtype=dtype,
            # A value's error is about the square of its residual, so this default leaves only rounding.
            tolerance=float(tolerance or math.sqrt(largest_error)),
            usual_error=rounding + _USUAL_SHARE_OF_OPERAND_ERROR * operand_error,
            largest_error=largest_error,
        )

    @property
    def tie_width(self) -> float:
        """The share by which two entries of a vector may differ in size, and yet be equal in truth."""
        return min(_WIDEST_TIE, _TOLERANCES_IN_A_TIE * max(self.tolerance, self.largest_error))

    def worst_residual_ratio(self, pairs: Eigenpairs, least_value: float) -> float:
        """Return the largest ratio of a residual to what is allowed for it. At 1 or less, all have converged.

        A residual is allowed what the tolerance asks, or what rounding makes unavoidable if that is more.
        The tolerance is a share of the value's height above `least_value`, the least that has been seen. On
        a flat spectrum every vector has a residual that is small beside the value itself.
        """
        largest = pairs.values[0]
        if largest <= 0:
            return 0.0
        heights = (pairs.values - max(0.0, least_value)) / largest
        allowed = np.maximum(self.tolerance * heights, self.largest_error)
        residual_norms = np.linalg.norm(pairs.residuals / largest, axis=0)
        return float((residual_norms / allowed).max())

    def has_underflowed(self, values: Array) -> bool:
        """Tell whether the type lost the squares of values that matter, down to eps times the largest."""
        limits = np.finfo(self.dtype)
        return bool(0 < values[0] < math.sqrt(limits.tiny) / float(limits.eps))

    def range_error(self, matrix_name: str) -> RangeError:
        remedy = "scale it" if self.dtype == double_of(self.dtype) else "scale it, or pass a wider dtype"
        return RangeError(f"the squares of {matrix_name} do not fit {self.dtype}: {remedy}")

    def warn_of_doubtful_values(self, values: Array, residuals: Array, passes: int) -> None:
        """Warn of singular values whose residuals miss the tolerance, and say if squaring is the cause."""
        # The last pass measures the values afresh, which adds its own rounding to a residual. Hence the 2.
        is_doubtful = residuals > 2 * self.tolerance * values
        # A pass errs by largest_error · s₀², which is more than tolerance · s² for any s below this.
        smallest_accurate = float(values[0]) * math.sqrt(self.largest_error / self.tolerance)
        is_too_small = is_doubtful & (values < smallest_accurate)
        if is_too_small.any():
            double = double_of(self.dtype)
            remedy = (
                "" if self.dtype == double else f". With dtype='{double}' and full precision, more are kept"
            )
            count = is_too_small.sum()
            notice = (
                f"{count} of the {len(values)} singular values are under {smallest_accurate:.3g}, "
                f"where squaring has cost them digits: they are right only to within their residuals{remedy}"
            )
            log.warning("%s", notice)

        is_unconverged = is_doubtful & ~is_too_small
        if is_unconverged.any():
            worst = (residuals[is_unconverged] / values[is_unconverged]).max()
            notice = (
                f"{is_unconverged.sum()} of the {len(values)} singular values have not converged after "
                f"{passes} passes: the worst residual is {worst:.1e} of its value, and tol is "
                f"{self.tolerance:.1e}"
            )
            log.warning("%s", notice)


def _working_type(stored: DType, options: Options) -> DType:
    """Return the type of the passes and the factors, or refuse a `dtype` that cannot serve."""
    default = FLOAT64 if is_exact(stored) else product_dtype(stored)
    if options.precision != "full":
        summed = summed_in(options.precision)
        if options.dtype and options.dtype != summed:
            raise InputError(f"precision {options.precision!r} sums in {summed}: leave dtype out")
        # A complex matrix keeps its type, since `summed` is real.
        return default if default.kind == "c" else summed
    asked = options.dtype or default
    is_wide_enough = asked.kind == default.kind and asked == product_dtype(asked, stored, FLOAT32)
    if not is_wide_enough:
        raise InputError(f"dtype {asked} cannot hold the factors of {stored}: leave it out to get {default}")
    return asked
