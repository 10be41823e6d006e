"""Finds the leading singular values and vectors of a matrix that need not fit in memory.

The eigenvectors of Aᴴ A come either from block Lanczos, with one pass over A for each block, or from one
Gram product and LAPACK, whichever is predicted to be quicker. A last pass turns them into the factors.

A pass reads A once, a band of whole rows at a time, to multiply it by a block of vectors. The Gram product is
all of Aᴴ A. With A made tall, its left singular vectors are called the long ones. They need not fit in
memory, and are handled in segments of rows.
"""

import math
import numbers
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from blockmm.algorithms.accuracy import Accuracy
from blockmm.algorithms.factors import FactorWriter
from blockmm.algorithms.krylov import Eigenpairs, Subspace
from blockmm.algorithms.pass_setup import open_passes, require_finite
from blockmm.errors import BudgetError, InputError, RangeError, log
from blockmm.execute import execute_step, require_unrelated
from blockmm.formats.decoded import spilling
from blockmm.forms.dense import DenseForm
from blockmm.matrix.kept_labels import pack_labels, reserve_labels
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.pass_plan import BLOCK_COPY_BYTES
from blockmm.planning.svd import Eigenproblem, SvdPlan
from blockmm.product import Product
from blockmm.results.base import Outcome
from blockmm.results.factors import Factors
from blockmm.results.opening import open_result
from blockmm.results.stats import Stats
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import Progress, reporting
from blockmm.runtime.strategy import choose_plan
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.dtypes import FLOAT64, Array, double_of
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_shape

# Lanczos gives up if the worst residual has not fallen to this share of its best within so many passes.
_IMPROVEMENT = 0.9
_MAX_PASSES_WITHOUT_IMPROVEMENT = 20
# It yields to the Gram product once its passes have cost as much as that would, and it has also taken this
# many times the passes that were expected. These three figures are heuristics.
_OVERRUN_BEFORE_GRAM = 1.5
# A segment of the long vectors gets one part in so many of the host budget.
_BUDGET_PARTS = 8


class Svd:
    """One call of `blockmm.svd`.

    The passes run over the matrix or over its transpose, which is called the oriented matrix. That is usually
    the tall one of the two, so that the eigenvectors are short and fit in memory. With an `out`, the Lanczos
    basis is saved after each pass, and a Gram product is stored as a step, so that either method resumes.
    """

    def __init__(
        self,
        matrix: Matrix,
        out: object,
        k: Any,
        tolerance: Any,
        seed: Any,
        runtime: Runtime,
        options: Options,
    ) -> None:
        """Check the user's arguments. Nothing is read or written yet."""
        if not isinstance(k, numbers.Integral) or isinstance(k, bool) or not 1 <= int(k) <= min(matrix.sides):
            raise InputError(
                f"k is {k!r}, and {matrix.name} is {format_shape(matrix.sides)}: "
                f"give an int from 1 to {min(matrix.sides):,}"
            )
        if not isinstance(seed, numbers.Integral) or int(seed) < 0:
            raise InputError(f"seed is {seed!r}: give an int, 0 or more")
        self._k = int(k)
        self._seed = int(seed)
        self._runtime = runtime
        self._options = options
        self._accuracy = Accuracy.of(matrix.dtype, tolerance, options)
        self._dtype = self._accuracy.dtype
        if self._dtype == FLOAT64:
            matrix = matrix.in_float64()

        self._destination = open_destination(out, options)
        self._destination.require_group()
        self._result_store = self._destination.result_store
        require_unrelated(self._result_store, [matrix], options)
        if self._result_store and runtime.shares_callers_memory:
            # Text that does not fit in memory is parsed once, into a temporary file.
            spill = spilling(self._result_store.temporary_location(""), runtime.budget.total_bytes)
            matrix = matrix.with_source(spill(matrix.source))
        self._matrix = matrix

        # An SVD is identified by its Gram product and these arguments, whichever method computes it.
        self._product = self._gram_product(matrix, self._destination)
        self._arguments = {"k": self._k, "tol": self._accuracy.tolerance, "seed": self._seed}
        self._job = ProductJob(self._product, self._arguments)
        self._timeline = Timeline(keep_spans=options.trace is not None)
        self._passes_made = 0

    def run(self) -> Factors:
        """Compute the factors, or find them complete."""
        start_time = time.perf_counter()
        result_writer = ResultWriter(self._job, self._options.overwrite)
        labels = self._matrix.labels
        budget = self._runtime.budget
        is_stored = self._result_store is not None
        with self._timeline.traced_to(self._options.trace), reserve_labels(labels, budget, is_stored):
            if self._result_store and result_writer.inspect() is Stored.INTACT:
                # This clears away leftovers, and says that the result is complete, "from the same input".
                result_writer.keep_published(inputs="input")
                plan = None
                provenance = self._result_store.provenance() or {}
                arrays = self._destination.open({})
            else:
                plan, provenance, arrays = self._compute(result_writer)

        values = np.asarray(arrays["s"])
        residuals = np.asarray(arrays["residuals"])
        passes = provenance["passes"]
        self._accuracy.warn_of_doubtful_values(values, residuals, passes)
        stats = Stats.of(self._timeline.tally, time.perf_counter() - start_time, 0)
        location = self._result_store.location if self._result_store else None
        if location and not pack_labels(labels, budget.free_bytes):
            labels = open_result(location).labels  # They are read back if they are ever asked for.
        outcome = Outcome(plan, stats, location, provenance, labels)
        return Factors(
            **vars(outcome), u=arrays["u"], s=values, vt=arrays["vt"], residuals=residuals, passes=passes
        )

    def _compute(self, result_writer: ResultWriter) -> tuple[SvdPlan, Provenance, dict[str, Any]]:
        """Compute and publish whatever earlier runs have left undone."""
        history = result_writer.resume()
        self._require_room()
        plan = self._plan(history)
        with ExitStack() as stack:
            # The lambda looks the passes up only at the end, since the Gram method replaces them.
            stack.callback(lambda: self._passes.close())
            stack.enter_context(result_writer.claim(has_steps=True))
            checkpoint = stack.enter_context(result_writer.checkpoint())
            self._destination.begin()
            checkpoint.begin_passes(self._job.key, self._is_transposed)
            self._report = stack.enter_context(reporting(self._options.progress, self._work_left(plan), 0))

            with self._reserve_memory():
                pairs = self._eigenpairs_by_lanczos(plan, checkpoint)
            if pairs is None:
                pairs = self._eigenpairs_by_gram()
            with self._reserve_memory():
                factors = self._write_factors(pairs)

            self._job.require_same_inputs()
            # The 1 is a placeholder for the depth of a product's step, which an SVD does not have.
            provenance = self._product.provenance(self._job.key, 1)
            provenance |= self._arguments | {"passes": self._passes_made}
            self._destination.finalize(factors.arrays, provenance, factors.manifest, self._matrix.labels)
            result_writer.publish()
        return plan, provenance, self._destination.open(factors.arrays)

    # Planning

    def _require_room(self) -> None:
        """Refuse if the disk cannot hold the factors."""
        free_bytes = self._result_store.free_bytes() if self._result_store else None
        # The long vectors are stored twice for a while.
        nbytes = (sum(self._matrix.sides) + max(self._matrix.sides)) * self._k * self._dtype.itemsize
        if free_bytes is not None and nbytes > free_bytes:
            raise BudgetError(
                f"the factors need {format_bytes(nbytes)}, and the disk of {self._destination.name} has "
                f"{format_bytes(free_bytes)} free: make room, choose another disk, or lower k"
            )

    def _plan(self, history: History) -> SvdPlan:
        """Orient the matrix, open the passes over it, and choose the method.

        The matrix is made tall, unless its storage favours the other way or an unfinished run has chosen.
        """
        rows, columns = self._matrix.sides
        self._is_transposed = history.is_transposed if history.has_work else rows < columns
        self._open_passes(may_transpose=not history.has_work)
        problem = self._eigenproblem(self._oriented.sides[1])
        return problem.plan(self._passes.plan, self._runtime.budget.total_bytes, self._gram_seconds())

    @property
    def _oriented(self) -> Matrix:
        return self._matrix.T if self._is_transposed else self._matrix

    def _eigenproblem(self, vector_length: int) -> Eigenproblem:
        return Eigenproblem(vector_length, self._k, self._accuracy.tolerance, double_of(self._dtype).itemsize)

    def _reserve_memory(self) -> AbstractContextManager[None]:
        """Set aside what the solver and the factors need, so that the passes take only the rest."""
        budget = self._runtime.budget
        height, width = self._oriented.sides
        # Factors in memory count the long vectors twice: as scratch, and in their final form.
        factor_bytes = self._destination.held_bytes((2 * height + width) * self._k * self._dtype.itemsize)
        solver_bytes = self._eigenproblem(width).solver_bytes(budget.total_bytes)
        segment_bytes = budget.total_bytes // _BUDGET_PARTS
        needed = factor_bytes + solver_bytes + segment_bytes
        # The passes must be left at least as much as a segment gets.
        if _BUDGET_PARTS * (budget.total_bytes - needed) < budget.total_bytes:
            # With twice this, a segment and the passes' least share fit in the other half.
            enough = format_bytes(2 * (factor_bytes + solver_bytes), at_least=True)
            remedy = ", or an out path for the factors" if 2 * factor_bytes > needed else ""
            raise BudgetError(
                f"host_memory is {format_bytes(budget.total_bytes)}, which is too small for "
                f"k = {self._k:,}: give {enough} or more{remedy}"
            )
        return budget.reserve(needed)

    def _open_passes(self, *, may_transpose: bool = False, keeps: bool = True) -> None:
        """Plan passes over the oriented matrix. With `keeps`, they keep what fits of it for the next pass.

        With `may_transpose`, the orientation flips if the storage is much quicker to read the other way.
        """
        height, _ = self._oriented.sides
        # Transposed, the eigenvectors have `height` entries. The smallest solver, which is what a budget of 0
        # gives, must then fit in half of the budget.
        least_bytes_if_transposed = self._eigenproblem(height).solver_bytes(0)
        can_transpose = 2 * least_bytes_if_transposed < self._runtime.budget.total_bytes
        with self._reserve_memory():
            self._passes, prefers_transpose = open_passes(
                self._oriented,
                self._runtime,
                self._options,
                self._timeline,
                dtype=self._dtype,
                columns=self._k,
                keeps=keeps,
                destination=self._destination,
                may_transpose=may_transpose and can_transpose,
            )
        if prefers_transpose:
            # The solver needs another amount of memory that way, so the passes are planned again.
            self._is_transposed = not self._is_transposed
            self._open_passes(keeps=keeps)

    def _gram_seconds(self) -> float:
        """Predict the time of the Gram product, which is infinite if it cannot be used."""
        gram_bytes = self._eigenproblem(self._oriented.sides[1]).gram_bytes
        if gram_bytes >= self._runtime.budget.total_bytes:
            return math.inf
        # A product cannot conjugate an operand.
        if self._dtype.kind == "c":
            return math.inf
        # A cluster's workers need somewhere to store it.
        if not self._result_store and not self._runtime.shares_callers_memory:
            return math.inf
        try:
            _, plan = choose_plan(self._gram_step(), self._runtime, History(), verify=False)
        except BudgetError:
            return math.inf
        return plan.seconds

    def _gram_product(self, matrix: Matrix, out: object) -> Product:
        options = Options(precision=self._options.precision, dtype=self._dtype)
        return Product.of(matrix.T, matrix, out, options, DenseForm)

    def _gram_step(self) -> Product:
        """Return the Gram product of the oriented matrix, stored as a step if the result is stored."""
        location = self._result_store.step_location("gram") if self._result_store else None
        return self._gram_product(self._oriented, location)

    # Progress

    def _work_left(self, plan: SvdPlan) -> int:
        """Estimate the multiply-adds that remain, those of the last pass included."""
        height, width = self._oriented.sides
        if plan.starts_with_gram:
            work_per_entry = width / 2  # for one triangle
        else:
            passes_left = max(1, plan.krylov_passes - self._passes_made)
            work_per_entry = 2 * passes_left * plan.block  # forwards and backwards
        return round(height * width * (work_per_entry + self._k))

    @property
    def _work_of_last_pass(self) -> int:
        return math.prod(self._oriented.sides) * self._k

    def _heartbeat(self, work_left: int) -> Callable[[], None]:
        """Return a function that reports progress, given that `work_left` multiply-adds remain now."""
        counts = self._timeline.tally.counts
        total = counts["work"] + work_left
        return lambda: self._report(counts["work"], total)

    # Computing

    def _eigenpairs_by_lanczos(self, plan: SvdPlan, checkpoint: Checkpoint) -> Eigenpairs | None:
        """Iterate until the pairs converge or stall. Return None where the Gram product is the cheaper."""
        space = self._starting_subspace(plan, checkpoint)
        # The journal keeps the number of passes as its summed depth, and the subspace as its sums.
        if checkpoint.history.summed_depth:
            self._passes_made = checkpoint.history.summed_depth
            log.warning("resuming %s: %s passes are done", self._destination.name, self._passes_made)
        elif plan.starts_with_gram:
            return None
        else:
            self._extend(space, None, plan, checkpoint)

        best_ratio = math.inf
        passes_at_best = self._passes_made
        max_passes_before_gram = max(plan.passes_before_gram, _OVERRUN_BEFORE_GRAM * plan.krylov_passes)
        while True:
            pairs = space.ritz_pairs()
            wanted = pairs.leading(self._k)
            ratio = self._accuracy.worst_residual_ratio(wanted)
            if ratio < _IMPROVEMENT * best_ratio:
                best_ratio = ratio
                passes_at_best = self._passes_made
            if ratio <= 1 or space.spans_everything:
                return wanted
            if self._passes_made >= max_passes_before_gram:
                return None
            has_stalled = self._passes_made >= passes_at_best + _MAX_PASSES_WITHOUT_IMPROVEMENT
            if has_stalled or self._passes_made >= TUNING.svd_max_passes:
                return wanted
            self._extend(space, pairs, plan, checkpoint)

    def _starting_subspace(self, plan: SvdPlan, checkpoint: Checkpoint) -> Subspace:
        """Return the subspace that an earlier run saved, or else an empty one."""
        double = double_of(self._dtype)
        _, width = self._oriented.sides
        saved = checkpoint.saved_sums()
        state = np.empty((2, width, 0), double) if saved is None else saved.view(double).reshape(2, width, -1)
        return Subspace(state, plan.block, plan.basis)

    def _extend(
        self, space: Subspace, pairs: Eigenpairs | None, plan: SvdPlan, checkpoint: Checkpoint
    ) -> None:
        """Add one block to the subspace, with one pass over the matrix, and save it."""
        # Each pass has a generator of its own, so that a resumed run draws the same numbers.
        random = np.random.default_rng([self._seed, self._passes_made])
        block = space.next_block(pairs, random)
        heartbeat = self._heartbeat(self._work_left(plan))
        images = self._passes.run("gram", block.astype(self._dtype), heartbeat=heartbeat)
        self._require_finite(images)
        space.extend(block, images)
        self._passes_made += 1
        # The subspace is saved as the journal's sums, with the passes as their depth and this pass as 1 tile.
        checkpoint.save_sums(space.state, self._passes_made, 1)

    def _eigenpairs_by_gram(self) -> Eigenpairs:
        """Compute all of Aᴴ A, and have LAPACK find its leading eigenpairs."""
        from scipy.linalg import eigh

        # The product gets the whole budget, so the passes must let go of what they keep.
        self._passes.close()
        gram = self._compute_gram()
        self._require_finite(gram)
        width = len(gram)
        values, vectors = eigh(gram, subset_by_index=(width - self._k, width - 1), check_finite=False)
        self._passes_made += 1
        # Only one pass remains, so there is no use in keeping any of the matrix.
        self._open_passes(keeps=False)
        return Eigenpairs(values[::-1], vectors[:, ::-1], gram @ vectors[:, ::-1])

    def _compute_gram(self) -> Array:
        work_before = self._timeline.tally.counts["work"]

        def report(progress: Progress) -> None:
            self._report(work_before + progress.done, work_before + progress.total + self._work_of_last_pass)

        # A Gram product that another job left is of no use to anyone, so it is always overwritten.
        options = Options(overwrite=True, progress=report, trace=self._options.trace)
        result = execute_step(self._gram_step(), self._runtime, options)
        self._timeline.tally.absorb(result.stats._tally)
        return np.asarray(result, FLOAT64)

    def _write_factors(self, pairs: Eigenpairs) -> FactorWriter:
        """Make the last pass, which measures the singular values and stores the factors."""
        height, width = self._oriented.sides
        writer = FactorWriter(
            self._destination, height, self._segment_rows(), self._dtype, self._is_transposed
        )
        heartbeat = self._heartbeat(self._work_of_last_pass)

        def multiply(block: Array, rows: range) -> Array:
            product = self._passes.run("forward", block, rows, heartbeat)
            self._require_finite(product)
            return product

        values = writer.write(pairs, multiply, self._accuracy.usual_error)
        self._passes_made += 1
        self._timeline.count("bytes_written", (height + width) * self._k * self._dtype.itemsize)
        limits = np.finfo(self._dtype)
        # Below this, squares that matter have underflowed.
        # Those are the squares of values down to eps times the largest, which must be at least `tiny`.
        if 0 < values[0] < math.sqrt(limits.tiny) / float(limits.eps):
            raise self._range_error()
        return writer

    def _segment_rows(self) -> int:
        """Return how many rows of the long vectors are handled, and stored as a chunk, at a time."""
        # BLOCK_COPY_BYTES allows for all the copies that are made of one entry of a pass's product.
        entries_in_budget = self._runtime.budget.total_bytes // _BUDGET_PARTS // BLOCK_COPY_BYTES
        entries_in_chunk = TUNING.svd_chunk_bytes // self._dtype.itemsize
        max_rows = min(entries_in_budget, entries_in_chunk) // self._k
        # A pass multiplies whole bands only.
        band_rows = self._passes.plan.band_rows
        return max(1, max_rows // band_rows) * band_rows

    def _require_finite(self, products: Array) -> None:
        """If a product is not finite, blame an entry of the matrix that is not, or else an overflow."""
        if not np.isfinite(products).all():
            require_finite(self._matrix)
            raise self._range_error()

    def _range_error(self) -> RangeError:
        remedy = "scale it" if self._dtype == double_of(self._dtype) else "scale it, or pass a wider dtype"
        return RangeError(f"the squares of {self._matrix.name} do not fit {self._dtype}: {remedy}")
