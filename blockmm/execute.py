"""The one driver: refuse what cannot work, resume what was begun, compute, check, publish."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from blockmm import earlier
from blockmm.choosing import choose_plan
from blockmm.earlier import Stored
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
from blockmm.forms.base import Layout, Writer
from blockmm.geometry import Box, Tile
from blockmm.labels import Labels, encoded, require_aligned
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product, Recipe, recipe_digest
from blockmm.results.base import Outcome
from blockmm.results.opening import open_result
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import reporting
from blockmm.runtime.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.sources.described import DescribedSource
from blockmm.sources.matrix import Matrix
from blockmm.stats import Stats, write_trace
from blockmm.storage.destination import Written
from blockmm.storage.journal import Checkpoint, History, Journal, parse_journal
from blockmm.storage.place import Place, Provenance
from blockmm.storage.receipts import Receipt
from blockmm.units import format_bytes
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
    place, recipe = product.form.destination.place, product.recipe()
    require_unrelated(place, [m for m in product.operands.values() if m.origin is None], options)
    if options.addend and "addend" in product.operands:
        _notice_misaligned_addend(product, options.addend)
    stored = Stored.ABSENT if options.overwrite else earlier.find_result(product, recipe)
    try:
        done = _confirm(product, runtime, options, timeline) if stored is Stored.INTACT else None
        if done is None:
            if stored is not Stored.ABSENT:
                product.form.destination.require_repairable()
                log.warning("%s is damaged, and is computed again", product.form.destination.name)
            done = _run_to_the_end(
                product, recipe, runtime, options, timeline, options.overwrite or stored is not Stored.ABSENT
            )
    except BaseException:
        if options.trace and timeline.tally.counts["work"]:
            write_trace(options.trace, timeline.tally)
        raise
    if options.trace:
        write_trace(options.trace, timeline.tally)
    stats = Stats.of(timeline.tally, time.perf_counter() - started, done.tiles_resumed, done.plan.advice)
    provenance = product.provenance(recipe, done.plan.step_depth)
    return product.form.result(
        Outcome(done.plan, stats, place.location if place else None, provenance, product.labels), done.arrays
    )


def require_unrelated(place: Place | None, operands: list[Matrix], options: Options) -> None:
    """Neither the result nor the trace may land on or in anything else that the call uses."""
    locations = [location for matrix in operands for location in matrix.source.locations]
    if place:
        place.require_unrelated(
            locations, [pattern for matrix in operands for pattern in matrix.source.patterns]
        )
    taken = [*locations, *([place.location, f"{place.location}.partial"] if place else [])]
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
    destination, place = product.form.destination, product.form.destination.place
    assert place
    chosen, plan = choose_plan(product, runtime, History(), options.verify)
    # A chain's last product, whose operands are gone, can only be described.
    # Nor is text parsed again, only to look at a few entries, if it does not fit in memory.
    is_spilled = (
        chosen.held_bytes(plan.host_budget) < product.held_bytes(plan.host_budget) and not options.verify
    )
    if not is_spilled and not any(isinstance(source, DescribedSource) for source in product.sources):
        longest_sum = (place.provenance() or {}).get("longest_sum", len(product.region.depth))
        try:
            runtime.call(_check_published, runtime.prepare(product, timeline), longest_sum, options.verify)
        except VerificationError:
            if options.verify:
                raise
            return None
    log.warning("%s is already complete, from the same inputs and options", place.name)
    # A zarr array's coordinates lie beside it, and are no part of its fingerprint.
    if (labels := encoded(product.labels)) and encoded(open_result(place.location).labels) != labels:
        log.warning(
            "%s was stored without the labels that its inputs have now: "
            "pass overwrite (--overwrite) to store them",
            place.name,
        )
    place.tidy()
    return _Done(plan, destination.open({}), plan.tile_count)


def _check_published(budget: int, product: Product, longest_sum: int, is_thorough: bool) -> None:
    claim = product.claim(1)
    claim = claim._replace(rounding=claim.rounding._replace(longest_sum=longest_sum))
    product.form.check(
        earlier.published_matrices(product), claim, budget - product.held_bytes(budget), is_thorough
    )


def _run_to_the_end(
    product: Product, recipe: Recipe, runtime: Runtime, options: Options, timeline: Timeline, replaces: bool
) -> _Done:
    has_lost_work = False
    while True:
        try:
            return _run(product, recipe, runtime, options, timeline, replaces)
        except NoDeviceStartedError:
            pass  # The runtime now leaves those cards out. There may be others, or the CPU.
        except _WorkLostError as error:
            if has_lost_work:
                raise
            has_lost_work = True
            log.warning("%s; computing that part again", error)


def _run(
    product: Product, recipe: Recipe, runtime: Runtime, options: Options, timeline: Timeline, replaces: bool
) -> _Done:
    destination, place = product.form.destination, product.form.destination.place
    if place:
        place.require_replaceable(replaces)
    journal = place.journal.read() if place else b""
    history = earlier.unfinished_work(journal, recipe, destination.name, options.overwrite)
    lost = earlier.audit(history, product) if history.has_work else []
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
        locked(product, place, journal, history, recipe)
        if place
        else nullcontext(Checkpoint(history)) as checkpoint
    ):
        prepared = runtime.prepare(product, timeline)
        layout = Layout(
            plan.chunks, plan.host_budget, plan.affords_checksums, not runtime.shares_callers_memory
        )
        writer = prepared.form.writer(prepared.form, layout)
        checkpoint.begin(recipe, runtime.settings(product), plan.tiling, product.triangle)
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
        if not place:
            earlier.require_same_inputs(product, recipe)
        receipts = _receipts(product, checkpoint)
        claim = prepared.claim(plan.step_depth) if options.verify else None
        try:
            runtime.call(
                _seal, prepared, writer, claim, product.provenance(recipe, plan.step_depth), receipts
            )
        except VerificationError as error:
            _record_wrong(error, product, checkpoint)
            raise
        if place:
            place.publish(replaces)
    return _Done(plan, destination.open(writer.arrays), resumed)


@contextmanager
def locked(
    product: Product, place: Place, journal: bytes, history: History, recipe: Recipe
) -> Iterator[Checkpoint]:
    """After an error, say how to go on; and leave nothing behind where nothing was achieved."""
    with place.claimed():
        if place.journal.read() != journal:
            raise ResultExistsError(f"another run was writing {place.name} a moment ago: try again")
        checkpoint = Journal(history, place, partial(earlier.require_same_inputs, product, recipe))
        try:
            if not history.has_work:
                place.discard_work()
            # Scratch files that no record vouches for are left over from tiles that were not finished.
            vouched = [
                history.sums,
                *(receipt for files in history.finished.values() for receipt in files or ()),
            ]
            for name in {*place.scratch.names()} - {receipt.name for receipt in vouched if receipt}:
                place.scratch.remove(name)
            yield checkpoint
        except BaseException as error:
            with suppress(BlockmmError):
                checkpoint.flush(at_any_cost=True)
            try:
                if recipe_digest(recipe) and parse_journal(place.journal.read(), place.name).has_work:
                    error.add_note(
                        f"Finished work is kept beside {place.name}: run the same command again to go on."
                    )
                else:
                    place.discard_work()
            except BlockmmError as cause:
                error.add_note(f"What was written could not be cleared away: {cause}")
            raise


def _nan_notices(budget: int, product: Product) -> list[str]:
    lines = {"rows": product.a} if product.is_symmetric else {"rows": product.a, "columns": product.b.T}
    return [
        f"{count:,} of the {matrix.sides[0]:,} {side} of {matrix.source.name} hold NaN, so their entries "
        "are NaN and lose to every number: standardize(missing=np.nan) would count each NaN as the mean"
        for side, matrix in lines.items()
        if (count := matrix.count_nan_rows(budget - product.held_bytes(budget)))
    ]


def _receipts(product: Product, checkpoint: Checkpoint) -> list[Receipt]:
    """Those of all finished work, once its files have been seen to be still there."""
    finished = {box: files or [] for box, files in checkpoint.history.finished.items()} | dict(
        checkpoint.finished
    )
    if lost := earlier.lost_boxes(product.form.destination, finished, is_thorough=False):
        for box in lost:
            checkpoint.record_wrong(box)
        raise _WorkLostError(
            f"the files of C{lost[0]} in {product.form.destination.name} were lost or changed during the run"
        )
    return [receipt for files in finished.values() for receipt in files]


def _seal(
    budget: int,
    product: Product,
    writer: Writer,
    claim: Claim | None,
    provenance: Provenance,
    receipts: list[Receipt],
) -> None:
    receipts, destination = receipts + writer.assemble(), product.form.destination
    if claim:
        arrays = {
            name: Matrix(Written(destination, array.spec, array)) for name, array in writer.arrays.items()
        }
        product.form.check(arrays, claim, budget - product.held_bytes(budget), is_thorough=True)
    destination.seal(writer.arrays, provenance, receipts, product.labels)


def _total_and_done(product: Product, plan: Plan, history: History) -> tuple[int, int]:
    """In multiply-adds."""
    problem = plan.problem
    left = (Tile(*box, problem.region.depth) for box in Remainder(history.finished).of(product.region.box))
    total = problem.work(product.region)
    return total, total - sum(map(problem.work, left))


def _require_room(product: Product, plan: Plan, history: History) -> None:
    place = product.form.destination.place
    if place is None or (free := place.free_bytes()) is None:
        return
    total, done = _total_and_done(product, plan, history)
    # Saved sums are work done, but take none of the result's room.
    left = 1 if history.summed_depth else 1 - done / max(1, total)
    if product.form.stored_bytes(plan.chunks) * left > free:
        raise BudgetError(
            f"the result is {format_bytes(plan.bytes_written)}, and the disk of {place.name} has "
            f"{format_bytes(free)} free: make room, choose another disk, or keep less with topk and threshold"
        )


def _record_wrong(error: VerificationError, product: Product, checkpoint: Checkpoint) -> None:
    """Have the next run compute the damaged part again."""
    lines = zip((error.rows, error.columns), product.region.box, strict=True)
    wrong = Box(*(range(min(bad), max(bad) + 1) if bad else side for bad, side in lines))
    for box in {wrong, wrong.T} if product.triangle else {wrong}:
        checkpoint.record_wrong(box)
