"""Pick the kernel for the plain product of two operands, and bound what a choice of kernel may change."""

from dataclasses import replace

from blockmm.errors import InputError, log
from blockmm.kernels.base import Arithmetic, Kernel
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.gemm import arithmetic_in, float_gemm
from blockmm.kernels.integers import ExactProduct
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.mean_and_scale import LARGEST_DEFERRED_MEAN
from blockmm.util.dtypes import FLOAT32, DType, is_exact, is_half, widened


def choose_kernel(a: DType, b: DType, result: DType, precision: str, strassen: int) -> Kernel:
    """Return the kernel for operands of these types, whose product is wanted in the type `result`."""
    # Narrow types are summed in wider ones. The exact types are the integers, and halves are 16-bit floats.
    summed = widened(result)
    if is_exact(summed):
        if strassen or precision != "full":
            option = "strassen" if strassen else f"precision {precision!r}"
            raise InputError(
                f"{option} would spoil an exact integer product: leave it out, or pass a float dtype"
            )
        return ExactProduct.of(a, b)
    if precision == "full":
        # Stored halves go to tensor cores as they are. Strassen's sums of them would be rounded.
        keeps_halves = a == b and is_half(a) and summed == FLOAT32 and not strassen
        arithmetic = Arithmetic(a if keeps_halves else summed, summed)
    elif summed.kind == "c":
        raise InputError(f"precision {precision!r} is for real matrices: leave it out for complex ones")
    else:
        arithmetic = arithmetic_in(precision)
        if precision in REDUCED_UNITS and summed != FLOAT32:
            log.warning(
                "precision %r rounds the operands, and sums in float32 instead of %s", precision, summed
            )
    return float_gemm(replace(arithmetic, strassen_levels=strassen))


def deferred_magnitude(matrix: Matrix) -> float:
    """Bound the mean that a kernel may subtract from an operand's entries only after multiplying by them.

    Kernels do that only for means within `LARGEST_DEFERRED_MEAN` times a typical normalised entry. A check of
    a stored result must allow for it, since it does not know which kernel was chosen.
    """
    return LARGEST_DEFERRED_MEAN * matrix.normalization.typical if matrix.normalization else 0.0
