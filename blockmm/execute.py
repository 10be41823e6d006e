"""The one driver: refuse what cannot work, resume what was begun, compute, check, publish."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from blockmm import resume
from blockmm.errors import (
    BlockmmError,
    BudgetError,
    InputError,
    NoDeviceStartedError,
    ResultExistsError,
    StorageError,
    VerificationError,
    log,
    quoted,
)
from blockmm.forms.base import Writer, WriterSetup
from blockmm.matrix.described import DescribedSource
from blockmm.matrix.labels import Labels, encoded, require_aligned
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import locations_of, patterns_of
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import JobKey, Product, job_key_digest
from blockmm.results.base import Outcome
from blockmm.results.opening import open_result
from blockmm.results.stats import Stats, write_trace
from blockmm.resume import Stored
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import reporting
from blockmm.runtime.strategy import choose_plan
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.store.destination import Written
from blockmm.store.journal import Checkpoint, History, Journal, parse_journal
from blockmm.store.manifest import ManifestEntry
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.util.geometry import Box, Tile
from blockmm.util.units import format_bytes
from blockmm.verification.claim import Claim


class _Done(NamedTuple):
    plan: Plan
    arrays: dict[str, Any]
    tiles_resumed: int


class _WorkLostError(StorageError):
    """Files of this very run were missing or damaged when it was to be published."""


def execute(product: Product, runtime: Runtime, options: Options) -> Any:
    """The result, of the type that the product's form gives it."""
    started, timeline = time.perf_counter(), Timeline(keep_spans=options.trace is not None)
    result_store, job_key = product.form.destination.result_store, product.job_key()
    require_unrelated(result_store, [m for m in product.operands.values() if m.origin is None], options)
    if options.addend and "addend" in product.operands:
        _notice_misaligned_addend(product, options.addend)
    stored = Stored.ABSENT if options.overwrite else resume.find_result(product, job_key)
    try:
        done = _confirm(product, runtime, options, timeline) if stored is Stored.INTACT else None
        if done is None:
            if stored is not Stored.ABSENT:
                product.form.destination.require_repairable()
                log.warning("%s is damaged, and is computed again", product.form.destination.name)
            done = _run_to_the_end(
                product, job_key, runtime, options, timeline, options.overwrite or stored is not Stored.ABSENT
            )
    except BaseException:
        if options.trace and timeline.tally.counts["work"]:
            write_trace(options.trace, timeline.tally)
        raise
    if options.trace:
        write_trace(options.trace, timeline.tally)
    stats = Stats.of(timeline.tally, time.perf_counter() - started, done.tiles_resumed, done.plan.advice)
    provenance = product.provenance(job_key, done.plan.step_depth)
    return product.form.result(
        Outcome(
            done.plan, stats, result_store.location if result_store else None, provenance, product.labels
        ),
        done.arrays,
    )


def require_unrelated(result_store: ResultStore | None, operands: list[Matrix], options: Options) -> None:
    """Neither the result nor the trace may land on or in anything else that the call uses."""
    locations = [location for matrix in operands for location in locations_of(matrix.view)]
    if result_store:
        result_store.require_unrelated(
            locations, [pattern for matrix in operands for pattern in patterns_of(matrix.view)]
        )
    taken = [
        *locations,
        *([result_store.location, f"{result_store.location}.partial"] if result_store else []),
    ]
    if options.trace and any(options.trace.is_relative_to(os.path.realpath(location)) for location in taken):
        raise InputError(
            f"the trace {quoted(options.trace)} would be written over or into a matrix: choose another name"
        )


def _notice_misaligned_addend(product: Product, addend: Matrix) -> None:
    is_column = addend.is_vector and product.form.sums.shape.kept[0]
    sides = addend.labels[::-1] if is_column else addend.labels
    for ours, theirs, what in zip(product.labels, sides, ("A's rows", "B's columns"), strict=True):
        try:
            require_aligned((Labels(), ours), (theirs, Labels()), (what, "the addend's"))
        except InputError as error:
            log.warning("the addend is added by position, but %s", error)


def _confirm(product: Product, runtime: Runtime, options: Options, timeline: Timeline) -> _Done | None:
    """The result that is stored already, unless some of its entries prove to be wrong."""
    destination, result_store = product.form.destination, product.form.destination.result_store
    assert result_store
    chosen, plan = choose_plan(product, runtime, History(), options.verify)
    # A chain's last product, whose operands are gone, can only be described.
    # Nor is text parsed again, only to look at a few entries, if it does not fit in memory.
    is_spilled = (
        chosen.held_bytes(plan.host_budget) < product.held_bytes(plan.host_budget) and not options.verify
    )
    if not is_spilled and not any(isinstance(source, DescribedSource) for source in product.sources):
        longest_sum = (result_store.provenance() or {}).get("longest_sum", len(product.region.depth))
        try:
            runtime.call(_check_published, runtime.prepare(product, timeline), longest_sum, options.verify)
        except VerificationError:
            if options.verify:
                raise
            return None
    log.warning("%s is already complete, from the same inputs and options", result_store.name)
    # A zarr array's coordinates lie beside it, and are no part of its fingerprint.
    if (labels := encoded(product.labels)) and encoded(open_result(result_store.location).labels) != labels:
        log.warning(
            "%s was stored without the labels that its inputs have now: "
            "pass overwrite (--overwrite) to store them",
            result_store.name,
        )
    result_store.tidy()
    return _Done(plan, destination.open({}), plan.tile_count)


def _check_published(budget: int, product: Product, longest_sum: int, is_thorough: bool) -> None:
    claim = product.claim(1)
    claim = claim._replace(rounding=claim.rounding._replace(longest_sum=longest_sum))
    product.form.check(
        resume.published_matrices(product), claim, budget - product.held_bytes(budget), is_thorough
    )


def _run_to_the_end(
    product: Product, job_key: JobKey, runtime: Runtime, options: Options, timeline: Timeline, replaces: bool
) -> _Done:
    has_lost_work = False
    while True:
        try:
            return _run(product, job_key, runtime, options, timeline, replaces)
        except NoDeviceStartedError:
            pass  # The runtime now leaves those cards out. There may be others, or the CPU.
        except _WorkLostError as error:
            if has_lost_work:
                raise
            has_lost_work = True
            log.warning("%s; computing that part again", error)


def _run(
    product: Product, job_key: JobKey, runtime: Runtime, options: Options, timeline: Timeline, replaces: bool
) -> _Done:
    destination, result_store = product.form.destination, product.form.destination.result_store
    if result_store:
        result_store.require_replaceable(replaces)
    journal = result_store.journal.read() if result_store else b""
    history = resume.unfinished_work(journal, job_key, destination.name, options.overwrite)
    lost = resume.audit(history, product) if history.has_work else []
    resumed = len(history.finished) + history.summed_tiles
    if history.has_work:
        log.warning("resuming %s: %s tiles are done", destination.name, f"{resumed:,}")
    else:
        history = History()
    product, plan = choose_plan(product, runtime, history, options.verify)
    _require_room(product, plan, history)
    if plan.advice:
        log.warning("%s", plan.advice)

    with (
        locked(product, result_store, journal, history, job_key)
        if result_store
        else nullcontext(Checkpoint(history)) as checkpoint
    ):
        prepared = runtime.prepare(product, timeline)
        layout = WriterSetup(
            plan.chunks, plan.host_budget, plan.affords_checksums, not runtime.shares_callers_memory
        )
        writer = prepared.writer(layout)
        checkpoint.begin(job_key, runtime.settings(product), plan.tiling, product.is_triangular)
        for box in lost:
            checkpoint.record_wrong(box)
        with reporting(options.progress, *_total_and_done(product, plan, history)) as report:

            def heartbeat() -> None:
                checkpoint.flush()
                report(timeline.tally.counts["work"])

            runtime.compute(prepared, plan, writer, checkpoint, timeline, heartbeat)
        checkpoint.flush(at_any_cost=True)
        if timeline.tally.counts["tiles_after_nan"]:
            for notice in runtime.call(_nan_notices, prepared):
                log.warning("%s", notice)
        if not result_store:
            resume.require_same_inputs(product, job_key)
        manifest = _manifest(product, checkpoint)
        claim = prepared.claim(plan.step_depth) if options.verify else None
        try:
            runtime.call(
                _finalize, prepared, writer, claim, product.provenance(job_key, plan.step_depth), manifest
            )
        except VerificationError as error:
            _record_wrong(error, product, checkpoint)
            raise
        if result_store:
            result_store.publish(replaces)
    return _Done(plan, destination.open(writer.arrays), resumed)


@contextmanager
def locked(
    product: Product, result_store: ResultStore, journal: bytes, history: History, job_key: JobKey
) -> Iterator[Checkpoint]:
    """After an error, say how to go on; and leave nothing behind where nothing was achieved."""
    with result_store.claimed():
        if result_store.journal.read() != journal:
            raise ResultExistsError(f"another run was writing {result_store.name} a moment ago: try again")
        checkpoint = Journal(history, result_store, partial(resume.require_same_inputs, product, job_key))
        try:
            if not history.has_work:
                result_store.discard_work()
            # Scratch files that no record vouches for are left over from tiles that were not finished.
            vouched = [
                history.sums,
                *(manifest_entry for files in history.finished.values() for manifest_entry in files or ()),
            ]
            for name in {*result_store.scratch.names()} - {
                manifest_entry.name for manifest_entry in vouched if manifest_entry
            }:
                result_store.scratch.remove(name)
            yield checkpoint
        except BaseException as error:
            with suppress(BlockmmError):
                checkpoint.flush(at_any_cost=True)
            try:
                if (
                    job_key_digest(job_key)
                    and parse_journal(result_store.journal.read(), result_store.name).has_work
                ):
                    error.add_note(
                        f"Finished work is kept beside {result_store.name}: "
                        "run the same command again to go on."
                    )
                else:
                    result_store.discard_work()
            except BlockmmError as cause:
                error.add_note(f"What was written could not be cleared away: {cause}")
            raise


def _nan_notices(budget: int, product: Product) -> list[str]:
    lines = {"rows": product.a} if product.is_symmetric else {"rows": product.a, "columns": product.b.T}
    return [
        f"{count:,} of the {matrix.sides[0]:,} {side} of {matrix.name} hold NaN, so their entries "
        "are NaN and lose to every number: standardize(missing=np.nan) would count each NaN as the mean"
        for side, matrix in lines.items()
        if (count := matrix.count_nan_rows(budget - product.held_bytes(budget)))
    ]


def _manifest(product: Product, checkpoint: Checkpoint) -> list[ManifestEntry]:
    """Those of all finished work, once its files have been seen to be still there."""
    finished = {box: files or [] for box, files in checkpoint.history.finished.items()} | dict(
        checkpoint.finished
    )
    if lost := resume.lost_boxes(product.form.destination, finished, is_thorough=False):
        for box in lost:
            checkpoint.record_wrong(box)
        raise _WorkLostError(
            f"the files of C{lost[0]} in {product.form.destination.name} were lost or changed during the run"
        )
    return [manifest_entry for files in finished.values() for manifest_entry in files]


def _finalize(
    budget: int,
    product: Product,
    writer: Writer,
    claim: Claim | None,
    provenance: Provenance,
    manifest: list[ManifestEntry],
) -> None:
    manifest, destination = manifest + writer.assemble(), product.form.destination
    if claim:
        arrays = {
            name: Matrix(Written(destination, array.spec, array)) for name, array in writer.arrays.items()
        }
        product.form.check(arrays, claim, budget - product.held_bytes(budget), is_thorough=True)
    destination.finalize(writer.arrays, provenance, manifest, product.labels)


def _total_and_done(product: Product, plan: Plan, history: History) -> tuple[int, int]:
    """In multiply-adds."""
    problem = plan.problem
    left = (Tile(*box, problem.region.depth) for box in Remainder(history.finished).of(product.region.box))
    total = problem.work(product.region)
    return total, total - sum(map(problem.work, left))


def _require_room(product: Product, plan: Plan, history: History) -> None:
    result_store = product.form.destination.result_store
    if result_store is None or (free := result_store.free_bytes()) is None:
        return
    total, done = _total_and_done(product, plan, history)
    # Saved sums are work done, but take none of the result's room.
    left = 1 if history.summed_depth else 1 - done / max(1, total)
    if product.needs.stored_bytes(plan.chunks) * left > free:
        raise BudgetError(
            f"the result is {format_bytes(plan.bytes_written)}, and the disk of {result_store.name} has "
            f"{format_bytes(free)} free: make room, choose another disk, or keep less with topk and threshold"
        )


def _record_wrong(error: VerificationError, product: Product, checkpoint: Checkpoint) -> None:
    """Have the next run compute the damaged part again."""
    lines = zip((error.rows, error.columns), product.region.box, strict=True)
    wrong = Box(*(range(min(bad), max(bad) + 1) if bad else side for bad, side in lines))
    for box in {wrong, wrong.T} if product.is_triangular else {wrong}:
        checkpoint.record_wrong(box)
