"""Sets up the passes over a matrix that the operator and the SVD both use, and locates its NaN for them.

A pass reads the matrix once, a band of whole rows at a time, to multiply it by a block of vectors.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from blockmm.errors import BudgetError, HostBudgetError, InputError, log
from blockmm.formats.opening import open_matrix
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import resident_bytes
from blockmm.options import Options
from blockmm.planning.pass_plan import PassPlan
from blockmm.product import product_with_block
from blockmm.runtime.base import Passes, Runtime
from blockmm.runtime.passes.opening import parts_for_passes
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import Destination
from blockmm.util.dtypes import FLOAT32, DType
from blockmm.util.units import format_bytes

# A plan's slowdown is how many times longer its bands take to read than the storage's own order would.
# Passes over the transpose cannot give Aᴴ A v in one read, so they must be this many times as quick.
_MIN_SPEEDUP_TO_TRANSPOSE = 2
_MIN_SLOWDOWN_TO_WARN = 8
# Passes over the transpose must leave room for a block of vectors with this many bytes in a row.
_MIN_BLOCK_ROW_BYTES_TO_TRANSPOSE = 128
_ENTRIES_PER_SCAN = 1 << 18


def open_two_dimensional(x: object) -> Matrix:
    """Open an operand, and refuse it if it is a vector."""
    matrix = open_matrix(x)
    if matrix.is_vector:
        raise InputError(f"{matrix.name} is a vector: give a matrix")
    return matrix


class OrientedPasses(NamedTuple):
    passes: Passes
    is_transposed: bool  # whether they run over the matrix's transpose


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
    may_transpose: bool = True,
) -> OrientedPasses:
    """Plan passes over bands of a matrix's rows, or of its columns if its storage makes rows much slower.

    `dtype` and `columns` describe the blocks of vectors that will be multiplied. With `keeps`, as much of the
    matrix as fits stays in memory between passes. A cluster stores what it must prepare beside `destination`.
    """

    def passes_over(oriented: Matrix) -> Passes:
        product = product_with_block(oriented, columns, dtype, options.precision, destination)
        try:
            return runtime.passes(product, timeline, keeps)
        except HostBudgetError as error:
            # The message asks for twice this, as a margin.
            least = error.buffer_bytes + runtime.budget.reserved_bytes + resident_bytes(matrix.view)
            raise BudgetError(
                f"host_memory is {format_bytes(runtime.budget.total_bytes)}, which is too small{error.hint}: "
                f"give {format_bytes(2 * least, at_least=True)} or more"
            ) from None

    chosen = OrientedPasses(passes_over(matrix), is_transposed=False)
    slowdown_by_rows = chosen.passes.plan.slowdown
    # The passes over a lazy product choose for themselves how its operands are read.
    if may_transpose and not parts_for_passes(matrix) and slowdown_by_rows > _MIN_SPEEDUP_TO_TRANSPOSE:
        with suppress(BudgetError):
            by_columns = passes_over(matrix.T)
            is_quicker = _MIN_SPEEDUP_TO_TRANSPOSE * by_columns.plan.slowdown < slowdown_by_rows
            if is_quicker and by_columns.plan.block_bytes >= _MIN_BLOCK_ROW_BYTES_TO_TRANSPOSE:
                chosen = OrientedPasses(by_columns, is_transposed=True)
    return chosen


def warn_if_slow_to_read(matrix: Matrix, plan: PassPlan) -> None:
    """Say so if passes must read a matrix against the grain of its storage."""
    # Only the rows that do not stay in memory are read again in every pass.
    if plan.unkept_rows and not plan.scratch and plan.slowdown > _MIN_SLOWDOWN_TO_WARN:
        log.warning(
            "%s is stored so that reading it a block at a time is about %d times as slow: "
            "more host_memory would help",
            matrix.name,
            plan.slowdown,
        )


def require_finite(matrix: Matrix) -> None:
    """Refuse a matrix that holds NaN or infinity, and say where. NaN is allowed if it marks missing values.

    This reads the whole matrix, so it is called only once a product has turned out not to be finite.
    """
    missing = matrix.normalization.missing if matrix.normalization else None
    allows_nan = missing is not None and np.isnan(missing)
    for box, values in matrix.before_standardizing().scan(_ENTRIES_PER_SCAN):
        is_bad = np.isinf(values) if allows_nan else ~np.isfinite(values)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            raise InputError(
                f"{matrix.name} holds {values[row, column]} at [{box.rows[row]}, {box.columns[column]}]: "
                "replace it, or count it as its column's mean with standardize(missing=…) or --a-missing"
            )
