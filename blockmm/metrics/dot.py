"""The dot product, which makes an ordinary matrix product, and the types that it is computed in.

The `REDUCED_UNITS` are the precisions that round the operands and sum in float32. `EMULATED` is the precision
that gets float64 products from int8 arithmetic. The *exact* types are the integers and bool.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from blockmm.errors import InputError
from blockmm.kernels.choice import choose_kernel
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.gemm import EMULATED
from blockmm.kernels.on_device import with_prologues
from blockmm.kernels.panels import PanelPair
from blockmm.matrix.matrix import Matrix
from blockmm.metrics.base import Computation, Metric, Rescoring
from blockmm.metrics.rescoring import pair_products
from blockmm.options import Options
from blockmm.util.arrays import largest_magnitude, require_int64
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, DType, double_of, is_exact, product_dtype


class DotProduct(Metric):
    def computation(self, a: Matrix, b: Matrix, asked_dtype: DType | None, options: Options) -> Computation:
        plain = product_dtype(a.dtype, b.dtype)
        result_dtype = _result_dtype(plain, asked_dtype, options)
        summed = _summed_dtype(plain, result_dtype, asked_dtype is not None, options.precision)
        a, b = self._for_sums_in(summed, a, b)
        gemm = choose_kernel(a.dtype, b.dtype, summed, options.precision, options.strassen)
        kernel = with_prologues(gemm, a, b)
        # The same kernel serves a dense result and one that keeps only some entries.
        return Computation(a, b, kernel, kernel, kernel.arithmetic.accumulator_dtype, result_dtype)

    def score_on_host(self, pieces: Iterable[tuple[Array, Array]], into: Array) -> None:
        # Sums in double precision round to the same entries whichever rectangle they are read with.
        sums = np.zeros(into.shape, into.dtype if is_exact(into.dtype) else double_of(into.dtype))
        largest = 0  # a bound on the magnitudes of integer sums
        with np.errstate(all="ignore"):
            for a, b in pieces:
                dtype = sums.dtype
                if is_exact(dtype):
                    largest += largest_magnitude(a) * largest_magnitude(b) * len(b)
                    require_int64(largest)
                    # NumPy multiplies floats far more quickly, and they are exact for small integers.
                    dtype = FLOAT64 if largest < 2**53 else dtype
                terms = a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)
                sums += terms.astype(sums.dtype, copy=False)
            into[...] = sums.clip(-self.limit, self.limit, out=sums) if self.limit < math.inf else sums

    def rescoring_after_scan(self, dtype: DType, error: float, usual: Rescoring | None) -> Rescoring:
        return ProductRescoring(dtype, error, usual)

    def _for_sums_in(self, summed: DType, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        """Return the operands with the metric's own transforms as precise as the sums will be.

        The plain dot product has no transforms. The cosine overrides this, to normalise in float64 if need
        be.
        """
        return a, b


@dataclass(frozen=True)
class ProductRescoring(Rescoring):
    """Computes the sums themselves from their vectors, where a strip holds only upper bounds on them."""

    then: Rescoring | None  # which would follow a product in full precision, and so follows this

    def entry_cutoffs(self, cutoffs: Tensor, entry_dtype: torch.dtype) -> Tensor:
        return self.then.entry_cutoffs(cutoffs, entry_dtype) if self.then else cutoffs

    def values(
        self, entries: Tensor, rows: Tensor, columns: Tensor, vectors: PanelPair, max_entries: int
    ) -> Tensor:
        sums = pair_products(vectors.rows.values, vectors.columns.values, rows, columns, max_entries)
        return self.then.values(sums, rows, columns, vectors, max_entries) if self.then else sums


def _result_dtype(plain: DType, asked: DType | None, options: Options) -> DType:
    """Return the type of `alpha * a @ b + beta * addend`, where `plain` is that of `a @ b`."""
    addend = options.addend if options.beta else None
    natural = product_dtype(plain, addend.dtype) if addend else plain
    # The sum of the factors has the widest of their kinds: int, float or complex.
    factors = options.alpha + (options.beta if addend else 0)
    if isinstance(factors, complex):
        natural = product_dtype(FLOAT64 if is_exact(natural) else natural, np.dtype(np.complex64))
    elif is_exact(natural) and isinstance(factors, float):
        natural = FLOAT64
    elif options.precision in REDUCED_UNITS and natural == FLOAT64:
        natural = FLOAT32
    elif options.precision == EMULATED and natural.kind == "f":
        natural = FLOAT64
    if asked is None:
        return natural
    if not np.can_cast(natural, asked, "same_kind") and not (is_exact(natural) and is_exact(asked)):
        raise InputError(f"dtype {asked} cannot hold this product: leave it out to get {natural}")
    return asked


def _summed_dtype(plain: DType, result: DType, was_asked_for: bool, precision: str) -> DType:
    """Return the type in which `a @ b` should be summed for a result of the given type."""
    # Integers are multiplied exactly, even if a factor or the addend makes the result a float.
    if is_exact(plain) and not was_asked_for:
        return plain
    if result.kind == "c" and plain.kind != "c":
        return np.finfo(result).dtype  # Only the factors or the addend are complex.
    # The kernel will sum in float32 anyway. It is given the operands' type, to warn if that is wider.
    if precision in REDUCED_UNITS and not was_asked_for:
        return plain
    return result
