"""Store a lazy product once, where a solver's passes would spend longer on computing it again and again.

A *pass* multiplies the matrix by a thin block of vectors. The rule is that of `runtime/staging.py`.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from blockmm.algorithms.one_matrix import product_of_one
from blockmm.errors import BudgetError, log, quoted
from blockmm.execute import execute
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import DenseForm
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.fused_passes import FusedPassPlan
from blockmm.planning.layout import Scratch
from blockmm.product import product_with_block
from blockmm.runtime.base import Runtime
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.passes.opening import parts_for_passes
from blockmm.runtime.staging import place_for_product
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import FLOAT32
from blockmm.util.units import format_bytes


@contextmanager
def stored_if_quicker(
    matrix: Matrix, runtime: Runtime, options: Options, timeline: Timeline, columns: int = 1
) -> Iterator[Matrix]:
    """Give the matrix, or a copy of it that lasts until the context ends, for blocks of so many `columns`."""
    place = _place(matrix, runtime, options, columns)
    if place is None:
        yield matrix
        return
    with ExitStack() as holding:
        out = None
        where = "memory"
        if isinstance(place, Scratch):
            folder = holding.enter_context(tempfile.TemporaryDirectory(prefix="blockmm-", dir=place.folder))
            out = Path(folder, "product.npy")
            where = quoted(place.folder)
        log.warning(
            "%s is computed once and stored, as %s in %s, which is quicker than computing it in every pass",
            matrix.name,
            format_bytes(matrix.view.nbytes),
            where,
        )
        own = Options(precision=options.precision, progress=options.progress)
        result = execute(product_of_one(matrix, out, own, DenseForm, is_selection=False), runtime, own)
        timeline.tally.absorb(result.stats._tally)
        copy = open_matrix(out or np.asarray(result))
        if not out:
            holding.enter_context(runtime.budget.reserve(copy.view.nbytes))
        yield replace(copy, source_labels=matrix.labels)


def _place(matrix: Matrix, runtime: Runtime, options: Options, columns: int) -> Scratch | str | None:
    """Return where to store a lazy product: in "memory", in a folder, or None if passes should compute it."""
    parts = parts_for_passes(matrix)
    # A cluster's workers share no place to store it, and a plain product's passes never compute it.
    if not isinstance(runtime, LocalRuntime) or not parts or parts.is_plain:
        return None
    product = product_with_block(matrix, columns, FLOAT32, options.precision)
    try:
        with closing(runtime.passes(product, Timeline(), keeps=True)) as passes:
            plan = passes.plan
    except BudgetError:
        return None  # The caller's own passes will say which budget would do.
    assert isinstance(plan, FusedPassPlan)
    return place_for_product(plan, columns, matrix.view.nbytes, runtime.hardware)
