"""What the operator and the SVD share: which way a matrix is passed over, and finding its NaN."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from blockmm.errors import BudgetError, HostBudgetError, InputError, log
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import DenseForm
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import resident_bytes
from blockmm.options import Options
from blockmm.product import Product
from blockmm.runtime.base import Passes, Runtime
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import Destination
from blockmm.util.dtypes import FLOAT32, DType
from blockmm.util.units import format_bytes

_WORTH_TURNING, _WORTH_A_NOTICE = 2, 8  # times as slow
_NARROWEST_TURNED_BLOCK = 128  # bytes in a row
_SCANNED_ENTRIES = 1 << 18


def open_two_dimensional(x: object) -> Matrix:
    matrix = open_matrix(x)
    if matrix.is_vector:
        raise InputError(f"{matrix.name} is a vector: give a matrix")
    return matrix


class Oriented(NamedTuple):
    passes: Passes
    is_turned: bool  # whether they run over the transpose


def open_passes(
    matrix: Matrix,
    runtime: Runtime,
    options: Options,
    timeline: Timeline,
    *,
    dtype: DType = FLOAT32,
    columns: int = 1,
    keeps: bool = True,
    destination: Destination | None = None,
    may_turn: bool = True,
) -> Oriented:
    """In bands of rows, unless the storage makes those so slow that two passes the other way are quicker."""

    def passes_over(side: Matrix) -> Passes:
        block = Matrix(DescribedSource("the block", (side.sides[1], columns), dtype))
        product = Product.of(side, block, destination, Options(precision=options.precision), DenseForm)
        try:
            return runtime.passes(product, timeline, keeps)
        except HostBudgetError as error:
            least = error.buffer_bytes + runtime.budget.reserved_bytes + resident_bytes(matrix.view)
            raise BudgetError(
                f"host_memory is {format_bytes(runtime.budget.total_bytes)}, which is too small{error.hint}: "
                f"give {format_bytes(2 * least, at_least=True)} or more"
            ) from None

    chosen = Oriented(passes_over(matrix), False)
    if may_turn and chosen.passes.plan.slowdown > _WORTH_TURNING:
        with suppress(BudgetError):
            plan = (turned := passes_over(matrix.T)).plan
            is_quicker = _WORTH_TURNING * plan.slowdown < chosen.passes.plan.slowdown
            if is_quicker and plan.block_bytes >= _NARROWEST_TURNED_BLOCK:
                chosen = Oriented(turned, True)
    if chosen.passes.plan.unkept_rows and (slowdown := chosen.passes.plan.slowdown) > _WORTH_A_NOTICE:
        log.warning(
            "%s is stored so that reading it in bands is about %d times as slow: more host_memory would help",
            matrix.name,
            slowdown,
        )
    return chosen


def require_finite(matrix: Matrix) -> None:
    """Reads the matrix, so it is for when a product has shown that something is amiss."""
    missing = matrix.normalization.missing if matrix.normalization else None
    skips_nan = missing is not None and np.isnan(missing)
    for box, values in matrix.before_standardizing().scan(_SCANNED_ENTRIES):
        for row, column in np.argwhere(np.isinf(values) if skips_nan else ~np.isfinite(values))[:1]:
            value = values[row, column]
            raise InputError(
                f"{matrix.name} holds {value} at [{box.rows[row]}, {box.columns[column]}]: replace it, or "
                "count it as its column's mean with standardize(missing=…) or --a-missing"
            )
