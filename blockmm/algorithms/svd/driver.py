"""Drives an SVD from start to end: check the arguments, resume, choose the method, compute and publish.

A pass reads the matrix A once, to multiply it by a block of vectors. The Gram product is all of Aᴴ A.
"""

import numbers
import time
from contextlib import ExitStack, closing
from typing import Any

from blockmm.algorithms.stored_product import stored_if_quicker
from blockmm.algorithms.svd.accuracy import Accuracy
from blockmm.algorithms.svd.choice import Choice, choose_method
from blockmm.algorithms.svd.factors import FactorWriter
from blockmm.algorithms.svd.gram import GramMethod, gram_product
from blockmm.algorithms.svd.krylov import Eigenpairs
from blockmm.algorithms.svd.lanczos import Lanczos
from blockmm.algorithms.svd.oriented import OrientedMatrix
from blockmm.algorithms.svd.progress import SvdProgress, work_left
from blockmm.errors import BudgetError, InputError, log
from blockmm.execute import require_unrelated
from blockmm.formats.decoded import spilling
from blockmm.matrix.kept_labels import pack_labels, reserve_labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.standardized import CentreAndScale
from blockmm.options import Options
from blockmm.planning.svd import SvdPlan
from blockmm.results.base import Outcome
from blockmm.results.factors import Factors
from blockmm.results.opening import open_result
from blockmm.results.stats import Stats
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import reporting
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.dtypes import FLOAT64
from blockmm.util.geometry import Box
from blockmm.util.units import format_bytes, format_count, format_shape


class Svd:
    """One call of `blockmm.svd`.

    With an `out`, the Lanczos basis is saved after each pass, and a Gram product is stored as a step, so that
    either method resumes.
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
        self._product = gram_product(matrix, self._destination, self._dtype, options)
        self._arguments = {"k": self._k, "tol": self._accuracy.tolerance, "seed": self._seed}
        self._job = ProductJob(self._product, self._arguments)
        self._timeline = Timeline(keep_spans=options.trace is not None)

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

        stats = Stats.of(self._timeline.tally, time.perf_counter() - start_time, 0)
        location = self._result_store.location if self._result_store else None
        if location and not pack_labels(labels, budget.free_bytes):
            labels = open_result(location).labels  # They are read back if they are ever asked for.
        factors = Factors.of(Outcome(plan, stats, location, provenance, labels), arrays)
        self._accuracy.warn_of_doubtful_values(factors.s, factors.residuals, factors.passes)
        return factors

    def _compute(self, result_writer: ResultWriter) -> tuple[SvdPlan, Provenance, dict[str, Any]]:
        """Compute and publish whatever earlier runs have left undone."""
        history = result_writer.resume()
        spare_bytes = self._spare_disk_bytes()
        with ExitStack() as stack:
            matrix = stack.enter_context(
                stored_if_quicker(self._matrix, self._runtime, self._options, self._timeline, self._k)
            )
            oriented, plan = self._plan(matrix, history, spare_bytes)
            stack.enter_context(closing(oriented))
            stack.enter_context(result_writer.claim(has_steps=True))
            checkpoint = stack.enter_context(result_writer.checkpoint())
            self._destination.begin()
            checkpoint.begin_passes(self._job.key, oriented.is_transposed)
            sides = oriented.matrix.sides
            report = stack.enter_context(
                reporting(self._options.progress, work_left(plan, sides, self._k, 0), 0)
            )
            progress = SvdProgress(report, self._timeline, plan, sides, self._k)

            pairs = self._eigenpairs(oriented, plan, checkpoint, progress)
            with oriented.reserve_memory():
                factors = self._write_factors(oriented, pairs, progress)
            standardizing = self._write_mean_and_scale(oriented, factors)

            self._job.require_same_inputs()
            # The 1 is a placeholder for the depth of a product's step, which an SVD does not have.
            provenance = self._product.provenance(self._job.key, 1)
            provenance |= self._arguments | standardizing | {"passes": oriented.passes_made}
            self._destination.finalize(factors.arrays, provenance, factors.manifest, self._matrix.labels)
            result_writer.publish()
        return plan, provenance, self._destination.open(factors.arrays)

    def _spare_disk_bytes(self) -> int:
        """Return the room that the factors leave on disk, or 0 if unknown. Refuse if they do not fit."""
        free_bytes = self._result_store.free_bytes() if self._result_store else None
        # The long vectors are stored twice for a while.
        nbytes = (sum(self._matrix.sides) + max(self._matrix.sides)) * self._k * self._dtype.itemsize
        if free_bytes is not None and nbytes > free_bytes:
            raise BudgetError(
                f"the factors need {format_bytes(nbytes)}, and the disk of {self._destination.name} has "
                f"{format_bytes(free_bytes)} free: make room, choose another disk, or lower k"
            )
        return 0 if free_bytes is None else free_bytes - nbytes

    def _plan(self, matrix: Matrix, history: History, spare_bytes: int) -> Choice:
        """Orient the matrix, open the passes over it, and choose the method.

        The matrix is made tall, unless its storage favours the other way or an unfinished run has chosen.
        """
        rows, columns = matrix.sides
        oriented = OrientedMatrix(
            matrix,
            history.is_transposed if history.has_work else rows < columns,
            self._k,
            self._accuracy,
            self._destination,
            self._runtime,
            self._options,
            self._timeline,
        )
        folder = self._result_store.temporary_location("") if self._result_store else None
        return choose_method(oriented, not history.has_work, folder, spare_bytes)

    def _eigenpairs(
        self, oriented: OrientedMatrix, plan: SvdPlan, checkpoint: Checkpoint, progress: SvdProgress
    ) -> Eigenpairs:
        """Run Lanczos if it was chosen or has begun, and the Gram method if not, or if Lanczos yields."""
        # The journal keeps the number of passes as its summed depth.
        oriented.passes_made = checkpoint.history.summed_depth
        if oriented.passes_made:
            passes = format_count(oriented.passes_made, "pass", "passes")
            log.warning("resuming %s, with %s done", self._destination.name, passes)
        if oriented.passes_made or not plan.starts_with_gram:
            oriented.warn_if_slow_to_read()
            with oriented.reserve_memory():
                lanczos = Lanczos(oriented, plan, self._seed, checkpoint, progress)
                if pairs := lanczos.leading_pairs():
                    return pairs
            del lanczos
        # The product gets the whole budget, so the passes must let go of what they keep.
        oriented.close()
        pairs = GramMethod(oriented).leading_pairs(progress.for_gram_product())
        oriented.open_for_last_pass()
        if plan.starts_with_gram:
            oriented.warn_if_slow_to_read()
        return pairs

    def _write_factors(
        self, oriented: OrientedMatrix, pairs: Eigenpairs, progress: SvdProgress
    ) -> FactorWriter:
        """Make the last pass, which measures the singular values and stores the factors."""
        height, width = oriented.matrix.sides
        writer = FactorWriter(
            self._destination, height, oriented.segment_rows, self._accuracy, oriented.is_transposed
        )
        heartbeat = progress.for_last_pass()
        values = writer.write(pairs, lambda block, rows: oriented.multiply("forward", block, rows, heartbeat))
        oriented.passes_made += 1
        self._timeline.count("bytes_written", (height + width) * self._k * self._dtype.itemsize)
        if self._accuracy.has_underflowed(values):
            raise self._accuracy.range_error(self._matrix.name)
        assert oriented.sum_of_squares is not None
        writer.write_explained_variance_ratio(values, oriented.sum_of_squares)
        return writer

    def _write_mean_and_scale(self, oriented: OrientedMatrix, writer: FactorWriter) -> Provenance:
        """Store the statistics of a standardised matrix, and return the record of the axis that they took."""
        # Only the passes' own copy of the matrix is sure to have been measured, perhaps on a worker.
        matrix = oriented.passes.matrix
        if not matrix.normalization or not isinstance(matrix.transforms[-1], CentreAndScale):
            return {}
        statistics = matrix.normalization.mean_and_scale(Box.of(matrix.view.shape))
        # The transform has its axis as the source is stored, and the user's matrix may be the transpose.
        stored_axis = matrix.transforms[-1].axis
        axis = 1 - stored_axis if self._matrix.transposed else stored_axis
        writer.write_mean_and_scale(statistics.mean.ravel(), statistics.scale.ravel(), axis)
        return {"standardized_axis": axis}
