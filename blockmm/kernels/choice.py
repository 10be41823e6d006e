"""Pick the kernel for a pair of operands."""

import numpy as np

from blockmm.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, DType, is_exact, widened
from blockmm.errors import InputError, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.integers import ExactProduct
from blockmm.kernels.product import Product, RangedProduct
from blockmm.kernels.strassen import Strassen

_REDUCED: dict[str, Product] = {
    "tf32": Product(FLOAT32, FLOAT32, "tf32"),
    "bf16": Product(BFLOAT16, FLOAT32, "bf16"),
    "fp16": RangedProduct(FLOAT16, FLOAT32, "fp16"),
}
PRECISIONS = ("full", *_REDUCED)


def require_known_mode(precision: object, strassen: object) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}: give one of {', '.join(PRECISIONS)}")
    if not isinstance(strassen, int | np.integer) or strassen not in (0, 1, 2):
        raise InputError(f"strassen is {strassen!r}: give 0, 1 or 2 levels")


def choose_kernel(a: DType, b: DType, result: DType, precision: str, strassen: int) -> Kernel:
    """The kernel for a product that is wanted as `result`."""
    require_known_mode(precision, strassen)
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
        as_stored = a == b and a in HALVES and summed == FLOAT32 and not strassen
        classical = Product(a if as_stored else summed, summed)
    elif summed.kind == "c":
        raise InputError(f"precision {precision!r} is for real matrices: leave it out for complex ones")
    else:
        classical = _REDUCED[precision]
        if summed != FLOAT32:
            log.warning(
                "precision %r rounds the operands, and sums in float32 instead of %s", precision, summed
            )
    return Strassen(classical, int(strassen)) if strassen else classical
