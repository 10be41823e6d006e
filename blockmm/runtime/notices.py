"""Tell the user that a precision gains nothing on a device, or that numbers have left their type's range."""

import numpy as np

from blockmm.errors import log
from blockmm.forms.anomalies import Anomaly
from blockmm.kernels.advice import precision_notice
from blockmm.kernels.base import Kernel
from blockmm.matrix.matrix import Matrix
from blockmm.planning.machine import Machine
from blockmm.product import Product
from blockmm.util.dtypes import DType, double_of, is_exact

_MAX_ENTRIES_PER_SCAN = 1 << 20


class PrecisionNotices:
    """Remembers what it has said, since one call may run many products and passes."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()

    def give(self, kernel: Kernel, sides: tuple[int, int, int], machine: Machine) -> None:
        """Warn of each device on which steps with these sides gain nothing from the kernel's precision.

        A *step* is one product on a device, and `sides` are its rows, depth and columns.
        """
        for processor in machine.lanes:
            notice = precision_notice(kernel, sides, processor)
            if notice and (processor.name, notice) not in self._given:
                self._given.add((processor.name, notice))
                log.warning("%s %s", processor.name, notice)


def anomaly_notices(budget: int, product: Product, anomalies: set[Anomaly]) -> list[str]:
    """Explain what a run has met. Inf and NaN have the operands read again, to see if they came from there.

    It is called through `Runtime.call`, which gives it the free host budget.
    """
    memory = budget - product.held_bytes(budget)
    summed = product.kernel.arithmetic.accumulator_dtype
    stored = product.form.sums.result_dtype
    notices = _nan_notices(product, memory) if Anomaly.SKIPPED_NAN in anomalies else []
    signs_of_overflow = {Anomaly.SKIPPED_NAN, Anomaly.NOT_FINITE, Anomaly.NOT_FINITE_WHEN_SCALED}
    may_have_overflowed = anomalies & signs_of_overflow and not notices
    if may_have_overflowed and all(has_finite_entries(each, memory) for each in product.operands.values()):
        notices.append(overflow_notice(stored if is_exact(summed) else summed))
    if Anomaly.MAP_NOT_FINITE in anomalies and all(
        has_finite_entries(each, memory) for each in product.operands.values()
    ):
        notices.append(
            "the function mapped over the product has overflowed or left its domain, and gives NumPy's "
            "values there, such as Inf or NaN: check it and its operands"
        )
    if Anomaly.TINY_SUMS in anomalies:
        notices.append(underflow_notice(summed))
    elif Anomaly.VANISHED in anomalies:
        notices.append(underflow_notice(stored))
    return notices


def overflow_notice(dtype: DType) -> str:
    return (
        f"some values are too large for {dtype}, so finite operands have given Inf or NaN: {_remedy(dtype)}"
    )


def underflow_notice(dtype: DType) -> str:
    return f"some values are too small for {dtype}, and have lost digits or become 0: {_remedy(dtype)}"


def _remedy(dtype: DType) -> str:
    widest = double_of(dtype)
    return "scale the operands" if dtype == widest else f"scale the operands, or compute in {widest}"


def has_finite_entries(matrix: Matrix, memory: int) -> bool:
    """Tell whether a matrix is free of NaN and Inf, but for any that centring and scaling it have made."""
    # An entry takes its value, a byte of mask, and the read's scratch. Half of `memory` is left as a margin.
    bytes_per_entry = matrix.dtype.itemsize + 1 + matrix.view.layout.scratch_per_entry
    entries = max(1, min(_MAX_ENTRIES_PER_SCAN, memory // 2 // bytes_per_entry))

    def is_finite(scanned: Matrix) -> bool:
        return all(np.isfinite(values).all() for _, values in scanned.scan(entries))

    before = matrix.before_standardizing()
    return is_finite(matrix) or (before is not matrix and is_finite(before))


def _nan_notices(product: Product, memory: int) -> list[str]:
    """Return a notice for each operand that holds NaN, which a selection passes over."""
    operands = {"rows": product.a} if product.is_symmetric else {"rows": product.a, "columns": product.b.T}
    notices = []
    for side, matrix in operands.items():
        if count := count_nan_rows(matrix, memory):
            notices.append(
                f"{count:,} of the {matrix.sides[0]:,} {side} of {matrix.name} hold NaN, so their entries "
                "are NaN and rank below every number: "
                "standardize(missing=np.nan) would count each NaN as the mean"
            )
    return notices


def count_nan_rows(matrix: Matrix, memory: int) -> int:
    """Count the rows that hold a NaN, reading the matrix within `memory` bytes."""
    holds_nan = np.zeros(matrix.sides[0], bool)
    # An entry takes its value, a byte of mask, and the read's scratch. Half of `memory` is left as a
    # margin.
    bytes_per_entry = matrix.dtype.itemsize + 1 + matrix.view.layout.scratch_per_entry
    entries = max(1, min(1 << 20, memory // 2 // bytes_per_entry))
    for box, values in matrix.scan(entries):
        holds_nan[box.slices[0]] |= np.isnan(values).any(1)
    return int(np.count_nonzero(holds_nan))
