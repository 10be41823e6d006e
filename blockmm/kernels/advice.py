"""Tell the user when the precision that was asked for will not pay, or when another would.

A *kernel* multiplies on a device, in *steps* whose sides are (rows, depth, columns). A *lane* is the device
that takes them, and its `rates` name the kinds of arithmetic for which it has fast units.
"""

from dataclasses import replace

from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.gemm import EMULATED
from blockmm.kernels.prologue import with_arithmetic
from blockmm.planning.machine import Processor
from blockmm.util.dtypes import FLOAT64


def precision_notice(kernel: Kernel, sides: tuple[int, int, int], lane: Processor) -> str | None:
    """Explain why a precision that is meant to be faster will not be, for steps of these sides on a lane.

    The text is the rest of a sentence that starts with the lane's name.
    """
    precision = kernel.arithmetic.precision
    if precision in REDUCED_UNITS and precision not in lane.rates:
        return f"has no {precision} units: the inputs are still rounded to it, for no gain in speed"
    if precision != EMULATED:
        return None
    if "int8" not in lane.rates:
        return "has no int8 units, and multiplies float64 natively"
    native = with_arithmetic(kernel, replace(kernel.arithmetic, precision="full"))
    if native.step_seconds(*sides, lane) < kernel.step_seconds(*sides, lane):
        return f"is faster at this in native float64: leave precision {EMULATED!r} out"
    return None


def emulated_variant(kernel: Kernel) -> Kernel | None:
    """Return the kernel that gets the same float64 product from int8 units, if there is one."""
    arithmetic = kernel.arithmetic
    is_native_float64 = arithmetic.precision == "full" and arithmetic.accumulator_dtype == FLOAT64
    if not is_native_float64 or not kernel.traits.suits_emulation:
        return None
    return with_arithmetic(kernel, replace(arithmetic, precision=EMULATED))
