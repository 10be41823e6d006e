"""Drives a product from start to end: refuse what cannot work, resume, compute, check and publish.

A product's form decides what is kept of C = A @ B: all of it, or a selection such as `topk`. A stored result
is built out of sight, and published by putting it at `out` once it is whole. Meanwhile a journal records each
finished rectangle with its manifest, the sizes and checksums of its files, and a later run reads that back as
a `History`. A claim is what a check needs in order to judge a result: the operands and their rounding.
"""

import os
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockmm.errors import (
    BudgetError,
    InputError,
    NoDeviceStartedError,
    StorageError,
    VerificationError,
    log,
    quoted,
)
from blockmm.formats.opening import open_matrix
from blockmm.forms.anomalies import Anomaly
from blockmm.forms.base import Writer, WriterSetup
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.kept_labels import pack_labels, reserve_labels
from blockmm.matrix.labels import check_alignment
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import locations_of, patterns_of
from blockmm.matrix.stored_labels import are_stored_alike, describe_labels
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.results.base import Outcome
from blockmm.results.opening import open_result
from blockmm.results.stats import Stats
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.runtime.notices import anomaly_notices
from blockmm.runtime.progress import reporting
from blockmm.runtime.strategy import choose_plan
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import WHOLE, UnpublishedSource
from blockmm.store.journal import Checkpoint, History
from blockmm.store.manifest import ManifestEntry
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util.geometry import Box, Tile
from blockmm.util.turns import turn
from blockmm.util.units import format_bytes, format_count
from blockmm.verification.claim import Claim


def execute(product: Product, runtime: Runtime, options: Options) -> Any:
    """Compute a product, or find it complete, and return the kind of result that its form gives."""
    start_time = time.perf_counter()
    timeline = Timeline(keep_spans=options.trace is not None)
    job = ProductJob(product)
    # An operand with an origin is a chain's intermediate, which rightly lies among the unfinished work.
    inputs = [matrix for matrix in product.operands.values() if matrix.origin is None]
    require_unrelated(job.result_store, inputs, options)
    if options.addend and "addend" in product.operands:
        _warn_of_misaligned_addend(product, options.addend)
    labels = product.labels
    with timeline.traced_to(options.trace), reserve_labels(labels, runtime.budget, bool(job.result_store)):
        done = _Run(product, job, runtime, options, timeline).reuse_or_compute()
    stats = Stats.of(timeline.tally, time.perf_counter() - start_time, done.tiles_resumed, done.plan.advice)
    location = job.result_store.location if job.result_store else None
    provenance = product.provenance(job.key, done.plan.step_depth)
    if location and not pack_labels(labels, runtime.budget.free_bytes):
        labels = open_result(location).labels  # They are read back if they are ever asked for.
    return product.form.result(Outcome(done.plan, stats, location, provenance, labels), done.arrays)


def execute_step(product: Product, runtime: Runtime, options: Options) -> Any:
    """Execute a product that is one step of a larger job, and is stored among that job's unfinished work.

    Here `overwrite` discards only what is damaged or what another job left. This step's own result is
    finished work, and is kept.
    """
    result_store = product.form.destination.result_store
    if options.overwrite and result_store and result_store.provenance():
        if ResultWriter(ProductJob(product), overwrite=False).inspect() is Stored.INTACT:
            options = replace(options, overwrite=False)
        else:
            # `overwrite` alone would not do on an object store, where a published result is never replaced.
            # This one is private to the larger job, so it is safe to delete.
            result_store.remove()
    return execute(product, runtime, options)


def require_unrelated(result_store: ResultStore | None, operands: list[Matrix], options: Options) -> None:
    """Refuse a result or a trace that would be written over or into anything else that the call uses."""
    locations = [location for matrix in operands for location in locations_of(matrix.view)]
    if result_store:
        patterns = [pattern for matrix in operands for pattern in patterns_of(matrix.view)]
        result_store.require_unrelated(locations, patterns)
        locations += [result_store.location, f"{result_store.location}.partial"]
    trace = options.trace
    if trace and any(trace.is_relative_to(os.path.realpath(location)) for location in locations):
        raise InputError(
            f"the trace {quoted(trace)} would be written over or into a matrix: choose another name"
        )


def _warn_of_misaligned_addend(product: Product, addend: Matrix) -> None:
    """Warn if the addend's row or column labels disagree with the product's."""
    # A vector is held as a row, but is added as a column if the result has a row axis.
    is_column = addend.is_vector and product.shape.kept[0]
    sides = addend.labels[::-1] if is_column else addend.labels
    for ours, theirs, what in zip(product.labels, sides, ("A's rows", "B's columns"), strict=True):
        check_alignment(ours, theirs, (what, "the addend's"), refuses=False)


class _Done(NamedTuple):
    """A published result, and how it came about."""

    plan: Plan
    arrays: dict[str, Any]
    tiles_resumed: int


class _WorkLostError(StorageError):
    """Files of this very run were missing or damaged when it was to be published."""


class _Run:
    """One call's work on one product, over however many attempts that takes."""

    def __init__(
        self, product: Product, job: ProductJob, runtime: Runtime, options: Options, timeline: Timeline
    ) -> None:
        self._product = product
        self._job = job
        self._runtime = runtime
        self._options = options
        self._timeline = timeline
        self._destination = product.form.destination
        self._result_writer = ResultWriter(job, options.overwrite)

    def reuse_or_compute(self) -> _Done:
        """Return this job's published result if it is whole and passes any spot check, or else compute it."""
        if self._result_writer.inspect() is Stored.INTACT:
            chosen, plan = choose_plan(self._product, self._runtime, History(), self._options.verify)
            if not self._can_check_entries(chosen, plan) or self._has_right_entries():
                self._result_writer.keep_published()
                self._warn_of_changed_labels()
                return _Done(plan, self._destination.open({}), plan.tile_count)
        return self._compute_with_retries()

    def _can_check_entries(self, chosen: Product, plan: Plan) -> bool:
        """Tell whether the operands are at hand to recompute some entries of the published result."""
        # A finished chain, such as (A @ B) @ C, has deleted its intermediate A @ B. When it is run again, a
        # `DescribedSource` stands in for that, which has a shape and a type but no entries.
        if any(isinstance(source, DescribedSource) for source in self._product.sources):
            return False
        # Text that does not fit in memory is not parsed again only for a spot check.
        # The `chosen` product then reads it from a scratch file, and so holds less memory.
        is_spilled = chosen.held_bytes(plan.host_budget) < self._product.held_bytes(plan.host_budget)
        return self._options.verify or not is_spilled

    def _has_right_entries(self) -> bool:
        """Spot check the published result. With `verify`, check all of it, and raise if it is wrong."""
        assert self._job.result_store
        provenance = self._job.result_store.provenance() or {}
        # The most additions that a term went through bounds the rounding. If unrecorded, assume all of k.
        longest_sum = provenance.get("longest_sum", len(self._product.region.depth))
        try:
            prepared = self._runtime.prepare(self._product, self._timeline)
            self._runtime.call(_check_published, prepared, longest_sum, self._options.verify)
        except VerificationError:
            if self._options.verify:
                raise
            return False
        return True

    def _warn_of_changed_labels(self) -> None:
        # A zarr array's coordinates lie beside it, and are no part of its fingerprint.
        result_store = self._job.result_store
        assert result_store
        labels = self._product.labels
        pack_labels(labels, self._runtime.budget.free_bytes)
        if describe_labels(labels) and not are_stored_alike(
            open_result(result_store.location).labels, labels
        ):
            log.warning(
                "%s was stored without the labels that its inputs have now: "
                "pass overwrite (--overwrite) to store them",
                result_store.name,
            )

    def _compute_with_retries(self) -> _Done:
        """Try again if no GPU started, and once if files were lost during the run."""
        has_lost_work = False
        while True:
            try:
                return self._attempt()
            except NoDeviceStartedError:
                pass  # The runtime leaves those GPUs out from here on. There may be others, or the CPU.
            except _WorkLostError as error:
                if has_lost_work:
                    raise
                has_lost_work = True
                log.warning("%s; computing that part again", error)

    def _attempt(self) -> _Done:
        """Plan, compute and publish whatever earlier runs have left undone."""
        history = self._result_writer.resume()
        tiles_resumed = len(history.finished) + history.summed_tiles
        if history.has_work:
            log.warning(
                "resuming %s, with %s done", self._destination.name, format_count(tiles_resumed, "tile")
            )
        product, plan = choose_plan(self._product, self._runtime, history, self._options.verify)
        _require_room(product, plan, history)
        if plan.advice:
            log.warning("%s", plan.advice)

        # Loading the operands and verifying take this process's memory too, so they are part of the turn.
        # On a cluster it is the workers' tasks that take turns, and they may be in this very process.
        own_turn = turn() if self._runtime.shares_callers_memory else nullcontext()
        with self._result_writer.claim(), own_turn, self._result_writer.checkpoint() as checkpoint:
            prepared = self._runtime.prepare(product, self._timeline)
            is_shared = not self._runtime.shares_callers_memory
            writer = prepared.writer(
                WriterSetup(plan.chunks, plan.host_budget, plan.affords_checksums, is_shared)
            )
            checkpoint.begin(
                self._job.key, self._runtime.settings(product), plan.tiling, product.is_triangular
            )
            self._compute_tiles(prepared, plan, writer, checkpoint)
            self._check_and_finalize(prepared, plan, writer, checkpoint)
            self._result_writer.publish()
        return _Done(plan, self._destination.open(writer.arrays), tiles_resumed)

    def _compute_tiles(self, product: Product, plan: Plan, writer: Writer, checkpoint: Checkpoint) -> None:
        """Compute the unfinished tiles into `writer`.

        The runtime calls `heartbeat` now and then, to journal finished work and to report the multiply-adds
        done.
        """
        total, done = _total_and_finished_work(product, plan, checkpoint.history)
        with reporting(self._options.progress, total, done) as report:

            def heartbeat() -> None:
                checkpoint.flush()
                report(self._timeline.tally.counts["work"])

            self._runtime.compute(product, plan, writer, checkpoint, self._timeline, heartbeat)
        checkpoint.flush(at_any_cost=True)
        self._warn_of(product, self._anomalies_of_tiles())

    def _anomalies_of_tiles(self) -> set[Anomaly]:
        return {anomaly for anomaly in Anomaly if self._timeline.tally.counts[anomaly]}

    def _warn_of(self, product: Product, anomalies: set[Anomaly]) -> None:
        if anomalies:
            for notice in self._runtime.call(anomaly_notices, product, anomalies):
                log.warning("%s", notice)

    def _check_and_finalize(
        self, product: Product, plan: Plan, writer: Writer, checkpoint: Checkpoint
    ) -> None:
        """Check the inputs, the files and, with `verify`, the entries. Then write the result's metadata."""
        if self._job.result_store is None:
            # A journal checks the inputs whenever it is flushed, but a result in memory has none.
            self._job.require_same_inputs()
        manifest = self._checked_manifest(checkpoint)
        claim = product.claim(plan.step_depth) if self._options.verify else None
        provenance = product.provenance(self._job.key, plan.step_depth)
        try:
            anomalies = self._runtime.call(_finalize, product, writer, claim, provenance, manifest)
        except VerificationError as error:
            _record_wrong_entries(error, product, checkpoint)
            raise
        # A writer that adds up its totals only at the end may meet an overflow that no tile has met.
        self._warn_of(product, anomalies - self._anomalies_of_tiles())

    def _checked_manifest(self, checkpoint: Checkpoint) -> list[ManifestEntry]:
        """Return the manifest of all finished work, once its files have been seen to be still there."""
        manifests = checkpoint.history.manifests | dict(checkpoint.finished)
        lost = self._destination.damaged_boxes(manifests, is_thorough=False)
        for box in lost:
            checkpoint.record_wrong(box)
        if lost:
            raise _WorkLostError(
                f"the files of C{lost[0]} in {self._destination.name} were lost or changed during the run"
            )
        return [entry for manifest in manifests.values() for entry in manifest]


def _total_and_finished_work(product: Product, plan: Plan, history: History) -> tuple[int, int]:
    """Return the multiply-adds of the whole product, and how many of them earlier runs have done."""
    problem = plan.problem
    unfinished = Remainder(history.finished).of(product.region.box)
    work_left = sum(problem.work(Tile(*box, problem.region.depth)) for box in unfinished)
    total = problem.work(product.region)
    return total, total - work_left


def _require_room(product: Product, plan: Plan, history: History) -> None:
    """Refuse if the disk cannot hold the part of the result that is still to be written."""
    result_store = product.form.destination.result_store
    free_bytes = result_store.free_bytes() if result_store else None
    if result_store is None or free_bytes is None:
        return
    total, done = _total_and_finished_work(product, plan, history)
    # Saved sums are work done, but take none of the result's room.
    # They are partial sums along k, and no entry is stored until its sum is complete.
    share_left = 1 if history.summed_depth else 1 - done / max(1, total)
    if product.needs.stored_bytes(plan.chunks) * share_left > free_bytes:
        raise BudgetError(
            f"the result is {format_bytes(plan.bytes_written)}, and the disk of {result_store.name} has "
            f"{format_bytes(free_bytes)} free: make room, choose another disk, or keep less with topk and "
            "threshold"
        )


def _record_wrong_entries(error: VerificationError, product: Product, checkpoint: Checkpoint) -> None:
    """Have the next run compute the part that failed verification again."""

    def span(wrong_lines: Any, all_lines: range) -> range:
        """Return the range around the wrong rows or columns, or all of them if the error names none."""
        return range(min(wrong_lines), max(wrong_lines) + 1) if wrong_lines else all_lines

    wrong = Box(span(error.rows, product.region.rows), span(error.columns, product.region.columns))
    # Where only one triangle is computed, a wrong entry may have come from its mirror image.
    for box in {wrong, wrong.T} if product.is_triangular else {wrong}:
        checkpoint.record_wrong(box)


# The functions below go through `Runtime.call`, so that they run where the data is, which may be on a
# cluster's worker. The runtime gives each the host budget there as its first argument.


def _check_published(budget: int, product: Product, longest_sum: int, is_thorough: bool) -> None:
    """Raise a `VerificationError` if the published result disagrees with the operands."""
    # The step depth of 1 is a placeholder. It only decides `longest_sum`, which the next line replaces.
    claim = product.claim(1)
    claim = claim._replace(rounding=claim.rounding._replace(longest_sum=longest_sum))
    matrices = {}
    for name, array in product.form.destination.open({}).items():
        # The check takes matrices. A scalar becomes 1 × 1, and a vector becomes a column, unless it is the
        # whole result and that has no row axis.
        matrix = open_matrix(array if array.ndim else np.reshape(array[...], 1))
        is_column = product.shape.kept[0] or name != WHOLE
        matrices[name] = matrix.two_dimensional(as_column=is_column)
    product.form.check(matrices, claim, budget - product.held_bytes(budget), is_thorough)


def _finalize(
    budget: int,
    product: Product,
    writer: Writer,
    claim: Claim | None,
    provenance: Provenance,
    manifest: list[ManifestEntry],
) -> set[Anomaly]:
    """Bring the result into its final form, verify it against `claim` if given, and write its metadata.

    Return the anomalies that the writer has met, since on a worker it is only a copy of the caller's.
    """
    destination = product.form.destination
    manifest = manifest + writer.assemble(manifest)
    if claim:
        matrices = {
            name: Matrix(UnpublishedSource(destination, array.spec, array))
            for name, array in writer.arrays.items()
        }
        product.form.check(matrices, claim, budget - product.held_bytes(budget), is_thorough=True)
    # Labels that fit are read from the inputs only once, for both the file and the returned result.
    pack_labels(product.labels, budget)
    destination.finalize(writer.arrays, provenance, manifest, product.labels)
    return writer.anomalies
