"""Pick the kernel for a pair of operands."""

from dataclasses import replace

from blockmm.errors import InputError, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.distance import Distance, summed_type
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.gemm import EMULATED, FloatGemm, ScaledFp16
from blockmm.kernels.integers import ExactProduct
from blockmm.kernels.normalising import Normalising
from blockmm.util.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, bfloat16, is_exact, is_half, widened


def _in_precision(precision: str) -> FloatGemm:
    if precision == EMULATED:
        return FloatGemm(FLOAT64, FLOAT64, precision)
    if precision == "fp16":
        return ScaledFp16(FLOAT16, FLOAT32, precision)
    return FloatGemm(bfloat16() if precision == "bf16" else FLOAT32, FLOAT32, precision)


def with_normalising(kernel: Kernel, stored: tuple[DType | None, DType | None]) -> Kernel:
    """`stored` has the types of the operands that `Normalising.suits`."""
    if all(dtype is None for dtype in stored):
        return kernel
    return Normalising(
        kernel.panel_dtype,
        kernel.accumulator_dtype,
        kernel.precision,
        stored,
        strassen_levels=kernel.strassen_levels,
    )


def distance_kernel(a: DType, b: DType, result: DType, precision: str, only_ranks: bool) -> Kernel:
    summed = summed_type((a, b), result, only_ranks)
    plain = FloatGemm(summed, summed) if precision == "full" else _in_precision(precision)
    return Distance(plain.panel_dtype, plain.accumulator_dtype, precision, (a, b), only_ranks)


def choose_kernel(a: DType, b: DType, result: DType, precision: str, strassen: int) -> Kernel:
    """The kernel for a product that is wanted as `result`."""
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
        as_stored = a == b and is_half(a) and summed == FLOAT32 and not strassen
        classical = FloatGemm(a if as_stored else summed, summed)
    elif summed.kind == "c":
        raise InputError(f"precision {precision!r} is for real matrices: leave it out for complex ones")
    else:
        classical = _in_precision(precision)
        if precision in REDUCED_UNITS and summed != FLOAT32:
            log.warning(
                "precision %r rounds the operands, and sums in float32 instead of %s", precision, summed
            )
    return replace(classical, strassen_levels=strassen)
