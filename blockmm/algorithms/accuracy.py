"""What an SVD is asked to reach, what its arithmetic allows, and what is to be said of the outcome."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from blockmm.algorithms.krylov import Eigenpairs
from blockmm.errors import InputError, log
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

_ROUNDINGS = 32  # that a pass may add up to
_USUAL_OPERAND_ERROR = 1 / 8  # of the worst, since errors cancel


class Accuracy(NamedTuple):
    dtype: DType  # of the passes and the factors
    tolerance: float
    # The error of a pass, as a share of the largest square.
    usual_error: float
    largest_error: float

    @classmethod
    def of(cls, stored: DType, tolerance: Any, options: Options) -> "Accuracy":
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1):
            raise InputError(f"tol is {tolerance!r}: give a number between 0 and 1")
        dtype = _working_type(stored, options)
        rounding, operands = unit_roundoff(dtype), OPERAND_ERROR[options.precision]
        return cls(
            dtype,
            float(tolerance or math.sqrt(_ROUNDINGS * rounding + operands)),
            rounding + _USUAL_OPERAND_ERROR * operands,
            _ROUNDINGS * rounding + operands,
        )

    def excess(self, pairs: Eigenpairs) -> float:
        """The worst residual, over what is asked of it or what rounding allows."""
        if (largest := pairs.values[0]) <= 0:
            return 0.0
        allowed = np.maximum(self.tolerance * pairs.values / largest, self.largest_error)
        return float((np.linalg.norm(pairs.residuals / largest, axis=0) / allowed).max())

    def say_what_is_doubtful(self, values: Array, residuals: Array, passes: int) -> None:
        least, double = (
            float(values[0]) * math.sqrt(self.largest_error / self.tolerance),
            double_of(self.dtype),
        )
        if lost := int((values < least).sum()):
            remedy = (
                "" if self.dtype == double else f". With dtype='{double}' and full precision, more are kept"
            )
            notice = (
                f"{lost} of the {len(values)} singular values are under {least:.3g}, where squaring has cost "
                f"them digits: they are right only to within their residuals{remedy}"
            )
            log.warning("%s", notice)
        # The last pass measures the values afresh, which adds its own rounding to a residual.
        if (is_open := (values >= least) & (residuals > 2 * self.tolerance * values)).any():
            notice = (
                f"{is_open.sum()} of the {len(values)} singular values have not converged after {passes} "
                f"passes: the worst residual is {(residuals[is_open] / values[is_open]).max():.1e} of its "
                f"value, and tol is {self.tolerance:.1e}"
            )
            log.warning("%s", notice)


def _working_type(stored: DType, options: Options) -> DType:
    natural = FLOAT64 if is_exact(stored) else product_dtype(stored)
    if options.precision != "full":
        summed = summed_in(options.precision)
        if options.dtype and options.dtype != summed:
            raise InputError(f"precision {options.precision!r} sums in {summed}: leave dtype out")
        return natural if natural.kind == "c" else summed
    asked = options.dtype or natural
    if asked.kind != natural.kind or asked != product_dtype(asked, stored, FLOAT32):
        raise InputError(f"dtype {asked} cannot hold the factors of {stored}: leave it out to get {natural}")
    return asked
