"""Tabulate the statistics of each column or each row of a matrix, from one read within the host budget.

Those of a lazy product are taken on the devices that compute it.
"""

from functools import partial
from typing import Any

import numpy as np

from blockmm.algorithms.one_matrix import fused_product
from blockmm.errors import BudgetError, StorageError
from blockmm.execute import execute
from blockmm.forms.moments import MomentsForm
from blockmm.lazy.factored import Factored, factored
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.moments import Accumulator, Moments, Wanted, bytes_per_line
from blockmm.matrix.queries import is_sequential, prepare_sources, resident_bytes
from blockmm.matrix.source import Source
from blockmm.matrix.statistics import take_moments
from blockmm.matrix.statistics_cache import MomentsCache
from blockmm.options import Options
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.progress import reporting
from blockmm.util.dtypes import Array
from blockmm.util.turns import turn
from blockmm.util.units import format_bytes, round_up_bytes

_TABLE_BYTES_PER_LINE = 10 * 8  # its seven columns, and temporaries while they are made
_MIN_READING_BYTES = 64 << 10


def describe(matrix: Matrix, axis: int, options: Options) -> Any:
    """Return the DataFrame of `Matrix.describe`."""
    import pandas

    stored_axis = matrix.stored_axis(axis, "described")
    # These are the very entries that `standardize` measures, so it finds their moments in the cache.
    entries, marker = matrix.for_standardizing(None)
    moments = _moments(entries, Wanted(stored_axis, marker, has_tallies=True), options)
    labels = matrix.source_labels[1 - stored_axis].values
    return pandas.DataFrame(_columns(moments), labels, copy=False)


def _moments(matrix: Matrix, wanted: Wanted, options: Options) -> Moments:
    """Return the moments of a matrix's lines from the cache, or else take them and leave them there."""
    view = matrix.view
    cache = MomentsCache(view, wanted)
    if recalled := cache.recall():
        return recalled.copy_for(wanted)
    with turn():
        hardware = Hardware(options)
        budget = hardware.host_budget
        # Text is parsed as it is scanned, so it need not be loaded.
        held_bytes = 0 if is_sequential(view) else resident_bytes(view)
        _require_room(view, wanted, budget, held_bytes)
        cache.note_content()
        fingerprint = view.fingerprint()
        if parts := _with_lines_as_rows(matrix, wanted):
            moments = _moments_on_devices(parts, view, hardware, options)
        else:
            with reporting(options.progress, view.shape[0] * view.shape[1], 0, counts_entries=True) as report:
                if not is_sequential(view):
                    prepare_sources([view], budget)
                moments = take_moments(view, wanted, budget - held_bytes, report)
    if view.fingerprint() != fingerprint:
        raise StorageError(f"{view.name} was changed while it was described")
    cache.keep(moments)
    return moments


def _with_lines_as_rows(matrix: Matrix, wanted: Wanted) -> Factored | None:
    """Take a lazy product apart, turned so that the lines to be described are its rows."""
    if wanted.missing is not None or not all(matrix.sides):
        return None
    matrix = matrix.two_dimensional()
    stored = matrix.T if matrix.transposed else matrix
    return factored(stored.T if wanted.axis == 0 else stored)


def _moments_on_devices(parts: Factored, view: Source, hardware: Hardware, options: Options) -> Moments:
    """Compute a lazy product, and keep only the moments of its rows. `view` gives its entries."""
    sides = parts.a.sides[0], parts.b.sides[1]
    wanted = Wanted(axis=1, has_tallies=True)
    accumulator = Accumulator(sides, view.dtype, wanted)
    product = fused_product(parts, None, options, partial(MomentsForm, accumulator=accumulator))
    runtime = LocalRuntime(hardware)
    with runtime.budget.reserve(sides[0] * bytes_per_line(view.dtype, wanted)):
        execute(product, runtime, options)
    return accumulator.moments


def _require_room(view: Source, wanted: Wanted, budget: int, held_bytes: int) -> None:
    """Refuse a budget that cannot hold the statistics themselves."""
    lines = view.shape[1 - wanted.axis]
    line_bytes = bytes_per_line(view.dtype, wanted) + _TABLE_BYTES_PER_LINE
    needed = held_bytes + lines * line_bytes + _MIN_READING_BYTES
    if needed > budget:
        raise BudgetError(
            f"host_memory is {format_bytes(budget)}, which is too small to describe {lines:,} vectors of "
            f"{view.name}: the least that works is {format_bytes(round_up_bytes(needed))}"
        )


@np.errstate(all="ignore")
def _columns(moments: Moments) -> dict[str, Array]:
    """Return the table's columns, in new arrays. A line without entries has NaN for all but its sums."""
    tallies = moments.tallies
    assert tallies
    unit = 1 if moments.unit is None else moments.unit
    # A quotient of exact counts is correctly rounded, so a frequency that equals a cutoff compares as equal.
    # The running mean serves where finite entries overflow their sum.
    mean = tallies.total / moments.count
    has_overflowed = ~np.isfinite(tallies.total) & np.isfinite(moments.mean)
    mean = np.where(has_overflowed, moments.mean * unit, mean)
    return {
        "count": moments.count.astype(np.int64),
        "nonzero": tallies.nonzero.astype(np.int64),
        "sum": tallies.total.copy(),
        "mean": np.clip(mean, tallies.minimum, tallies.maximum),
        "var": moments.squares / moments.count * unit * unit,
        "min": tallies.minimum.copy(),
        "max": tallies.maximum.copy(),
    }
