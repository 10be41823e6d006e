"""The leading singular triplets, by passes of Aᴴ A over a block, or by one Gram product."""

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
from blockmm.matrix.matrix import Matrix
from blockmm.options import Options
from blockmm.planning.pass_plan import BLOCK_COPY_BYTES
from blockmm.planning.svd import Eigenproblem, SvdPlan
from blockmm.product import Product
from blockmm.results.base import Outcome
from blockmm.results.factors import Factors
from blockmm.results.stats import Stats
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import reporting
from blockmm.runtime.strategy import choose_plan
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.store.opening import open_destination
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.dtypes import FLOAT64, Array, double_of
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes, format_shape

_PATIENCE = 20  # passes without the worst residual falling by a tenth


class Svd:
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
        if not isinstance(k, numbers.Integral) or isinstance(k, bool) or not 1 <= int(k) <= min(matrix.sides):
            raise InputError(
                f"k is {k!r}, and {matrix.name} is {format_shape(matrix.sides)}: "
                f"give an int from 1 to {min(matrix.sides):,}"
            )
        if not isinstance(seed, numbers.Integral) or int(seed) < 0:
            raise InputError(f"seed is {seed!r}: give an int, 0 or more")
        self._accuracy = Accuracy.of(matrix.dtype, tolerance, options)
        self._dtype = self._accuracy.dtype
        if self._dtype == FLOAT64:
            matrix = matrix.in_float64()
        self._matrix, self._k, self._seed = matrix, int(k), int(seed)
        self._runtime, self._options = runtime, options
        self._destination = open_destination(out, options)
        self._destination.require_group()
        require_unrelated(result_store := self._destination.result_store, [matrix], options)
        if result_store and runtime.shares_callers_memory:
            spill = spilling(result_store.inner("", is_lasting=False), runtime.budget.total_bytes)
            self._matrix = matrix = matrix.with_source(spill(matrix.source))
        self._timeline, self._passes_made = Timeline(), 0
        self._product = self._gram_product(matrix, self._destination)
        self._asked = {"k": self._k, "tol": self._accuracy.tolerance, "seed": self._seed}
        self._job = ProductJob(self._product, self._asked)

    def _gram_product(self, side: Matrix, out: object) -> Product:
        options = Options(precision=self._options.precision, dtype=self._dtype)
        return Product.of(side.T, side, out, options, DenseForm)

    def run(self) -> Factors:
        started, result_store, options = time.perf_counter(), self._destination.result_store, self._options
        result_writer = ResultWriter(self._job, options.overwrite)
        if result_store and result_writer.inspect() is Stored.INTACT:
            result_writer.keep_published("input")
            plan, provenance, arrays = None, result_store.provenance() or {}, self._destination.open({})
        else:
            plan, provenance, arrays = self._compute(result_writer)
        values, residuals = np.asarray(arrays["s"]), np.asarray(arrays["residuals"])
        self._accuracy.say_what_is_doubtful(values, residuals, provenance["passes"])
        stats = Stats.of(self._timeline.tally, time.perf_counter() - started, 0)
        outcome = vars(
            Outcome(
                plan, stats, result_store.location if result_store else None, provenance, self._matrix.labels
            )
        )
        return Factors(
            **outcome,
            u=arrays["u"],
            s=values,
            vt=arrays["vt"],
            residuals=residuals,
            passes=provenance["passes"],
        )

    def _compute(self, result_writer: ResultWriter) -> tuple[SvdPlan, Provenance, dict[str, Any]]:
        destination = self._destination
        history = result_writer.resume()
        if destination.result_store:
            self._require_room(destination.result_store)
        plan = self._plan(history)
        with ExitStack() as stack:
            stack.callback(lambda: self._passes.close())
            stack.enter_context(result_writer.claim(has_steps=True))
            checkpoint = stack.enter_context(result_writer.checkpoint())
            destination.begin()
            checkpoint.begin_passes(self._job.key, self._is_transposed)
            self._report = stack.enter_context(reporting(self._options.progress, self._work_left(plan), 0))
            with self._reserve_memory():
                pairs = self._by_krylov(plan, checkpoint)
            if pairs is None:
                pairs = self._by_gram()
            with self._reserve_memory():
                writer = self._write(pairs)
            self._job.require_same_inputs()
            provenance = (
                self._product.provenance(self._job.key, 1) | self._asked | {"passes": self._passes_made}
            )
            destination.finalize(writer.arrays, provenance, writer.manifest, self._matrix.labels)
            result_writer.publish()
        return plan, provenance, destination.open(writer.arrays)

    def _require_room(self, result_store: ResultStore) -> None:
        # The long vectors are stored twice for a while.
        nbytes = (sum(self._matrix.sides) + max(self._matrix.sides)) * self._k * self._dtype.itemsize
        if (free := result_store.free_bytes()) is not None and nbytes > free:
            raise BudgetError(
                f"the factors need {format_bytes(nbytes)}, and the disk of {result_store.name} has "
                f"{format_bytes(free)} free: make room, choose another disk, or lower k"
            )

    def _plan(self, history: History) -> SvdPlan:
        """On the shorter side, unless the storage favours the other or an unfinished run has chosen."""
        rows, columns = self._matrix.sides
        self._is_transposed = history.is_transposed if history.has_work else rows < columns
        self._open_passes(may_turn=not history.has_work)
        problem = self._eigenproblem(self._side.sides[1])
        return problem.plan(self._passes.plan, self._runtime.budget.total_bytes, self._gram_seconds())

    @property
    def _side(self) -> Matrix:
        """What the passes run over."""
        return self._matrix.T if self._is_transposed else self._matrix

    def _eigenproblem(self, length: int) -> Eigenproblem:
        return Eigenproblem(length, self._k, self._accuracy.tolerance, double_of(self._dtype).itemsize)

    def _reserve_memory(self) -> AbstractContextManager[None]:
        """Set aside what the solver and the factors need, so that the passes take only the rest."""
        budget = self._runtime.budget
        height, length = self._side.sides
        factors = self._destination.held_bytes((2 * height + length) * self._k * self._dtype.itemsize)
        solver = self._eigenproblem(length).solver_bytes(budget.total_bytes)
        # An eighth is for a stretch of the long vectors.
        needed = factors + solver + budget.total_bytes // 8
        if 8 * needed > 7 * budget.total_bytes:
            least = format_bytes(2 * (factors + solver), at_least=True)
            remedy = ", or an out path for the factors" if 2 * factors > needed else ""
            raise BudgetError(
                f"host_memory is {format_bytes(budget.total_bytes)}, which is too small for "
                f"k = {self._k:,}: give {least} or more{remedy}"
            )
        return budget.reserve(needed)

    def _open_passes(self, *, may_turn: bool = False, keeps: bool = True) -> None:
        height = self._side.sides[0]
        could_turn = 2 * self._eigenproblem(height).solver_bytes(0) < self._runtime.budget.total_bytes
        with self._reserve_memory():
            self._passes, is_turned = open_passes(
                self._side,
                self._runtime,
                self._options,
                self._timeline,
                dtype=self._dtype,
                columns=self._k,
                keeps=keeps,
                destination=self._destination,
                may_turn=may_turn and could_turn,
            )
        if is_turned:
            self._is_transposed = not self._is_transposed
            self._open_passes(keeps=keeps)

    def _gram_seconds(self) -> float:
        """Products take no conjugates, and on a cluster they are stored."""
        runtime, is_stored = self._runtime, self._destination.result_store is not None
        has_room = self._eigenproblem(self._side.sides[1]).gram_bytes < runtime.budget.total_bytes
        if self._dtype.kind == "c" or not has_room or not (is_stored or runtime.shares_callers_memory):
            return math.inf
        try:
            return choose_plan(self._gram_of_side(), runtime, History(), False)[1].seconds
        except BudgetError:
            return math.inf

    def _gram_of_side(self) -> Product:
        result_store = self._destination.result_store
        return self._gram_product(
            self._side, result_store.inner("gram", is_lasting=True) if result_store else None
        )

    def _work_left(self, plan: SvdPlan) -> int:
        """In multiply-adds, as far as can be told."""
        passes = max(1, plan.krylov_passes - self._passes_made)
        columns = self._side.sides[1] / 2 if plan.starts_with_gram else 2 * passes * plan.block
        return round(math.prod(self._side.sides) * (columns + self._k))

    def _heartbeat(self, work_left: int) -> Callable[[], None]:
        counts = self._timeline.tally.counts
        total = counts["work"] + work_left
        return lambda: self._report(counts["work"], total)

    def _by_krylov(self, plan: SvdPlan, checkpoint: Checkpoint) -> Eigenpairs | None:
        """None if the Gram product is cheaper, or has proved to be."""
        double, length, saved = double_of(self._dtype), self._side.sides[1], checkpoint.saved_sums()
        state = (
            np.empty((2, length, 0), double) if saved is None else saved.view(double).reshape(2, length, -1)
        )
        space, pairs = Subspace(state, plan.block, plan.basis), None
        if saved is not None:
            self._passes_made, pairs = checkpoint.history.summed_depth, space.ritz_pairs()
            log.warning("resuming %s: %s passes are done", self._destination.name, self._passes_made)
        elif plan.starts_with_gram:
            return None
        del state, saved
        best, best_at = math.inf, self._passes_made
        while True:
            if pairs:
                if (excess := self._accuracy.excess(pairs.leading(self._k))) < 0.9 * best:
                    best, best_at = excess, self._passes_made
                if excess <= 1 or space.is_everything:
                    return pairs.leading(self._k)
                if self._passes_made >= max(plan.passes_before_gram, 1.5 * plan.krylov_passes):
                    return None
                if self._passes_made >= min(TUNING.svd_max_passes, best_at + _PATIENCE):
                    return pairs.leading(self._k)
            block = space.next_block(pairs, np.random.default_rng([self._seed, self._passes_made]))
            heartbeat = self._heartbeat(self._work_left(plan))
            images = self._passes.run("gram", block.astype(self._dtype), heartbeat=heartbeat)
            space.extend(block, self._finite(images))
            self._passes_made += 1
            checkpoint.save_sums(space.state, self._passes_made, 1)
            pairs = space.ritz_pairs()

    def _by_gram(self) -> Eigenpairs:
        from scipy.linalg import eigh

        self._passes.close()
        done, length = self._timeline.tally.counts["work"], self._side.sides[1]
        after = math.prod(self._side.sides) * self._k
        options = Options(
            overwrite=True,
            progress=lambda now: self._report(done + now.done, done + now.total + after),
        )
        result = execute_step(self._gram_of_side(), self._runtime, options)
        self._timeline.tally.absorb(result.stats._tally)
        gram = self._finite(np.asarray(result, FLOAT64))
        del result
        values, vectors = eigh(gram, subset_by_index=(length - self._k, length - 1), check_finite=False)
        self._passes_made += 1
        self._open_passes(keeps=False)
        return Eigenpairs(values[::-1], vectors[:, ::-1], gram @ vectors[:, ::-1])

    def _finite(self, values: Array) -> Array:
        if not np.isfinite(values).all():
            require_finite(self._matrix)
            raise self._out_of_range()
        return values

    def _out_of_range(self) -> RangeError:
        remedy = "scale it" if self._dtype == double_of(self._dtype) else "scale it, or pass a wider dtype"
        return RangeError(f"the squares of {self._matrix.name} do not fit {self._dtype}: {remedy}")

    def _write(self, pairs: Eigenpairs) -> FactorWriter:
        band, k = self._passes.plan.band_rows, self._k
        most = (
            min(
                self._runtime.budget.total_bytes // 8 // BLOCK_COPY_BYTES,
                TUNING.svd_chunk_bytes // self._dtype.itemsize,
            )
            // k
        )
        stretch = most - most % band if most >= band else band
        writer = FactorWriter(
            self._destination, self._side.sides[0], stretch, self._dtype, self._is_transposed
        )
        heartbeat = self._heartbeat(math.prod(self._side.sides) * k)
        values = writer.write(
            pairs,
            lambda block, rows: self._finite(self._passes.run("forward", block, rows, heartbeat)),
            self._accuracy.usual_error,
        )
        self._passes_made += 1
        self._timeline.count("bytes_written", sum(self._side.sides) * k * self._dtype.itemsize)
        limits = np.finfo(self._dtype)
        if 0 < values[0] < math.sqrt(limits.tiny) / float(limits.eps):
            raise self._out_of_range()
        return writer
