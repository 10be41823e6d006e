"""The one driver: refuse what cannot work, resume what was begun, compute, check, publish."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from blockmm.errors import (
    BlockmmError,
    BudgetError,
    InputError,
    NoDeviceStartedError,
    ResultExistsError,
    StorageError,
    VerificationError,
    log,
)
from blockmm.forms.base import Outcome, Writer
from blockmm.geometry import Box, Tile
from blockmm.options import Options
from blockmm.planning.plan import Plan
from blockmm.product import Product, Recipe, differences, recipe_digest
from blockmm.runtime.base import Runtime
from blockmm.runtime.progress import reporting
from blockmm.runtime.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.stats import Stats, write_trace
from blockmm.storage.journal import Checkpoint, History, Journal, parse_journal
from blockmm.storage.place import Place, Provenance
from blockmm.units import format_bytes
from blockmm.verification.freivalds import Claim


def execute(product: Product, runtime: Runtime, options: Options) -> Any:
    """The result, of the type that the product's form gives it."""
    started, timeline = time.perf_counter(), Timeline(keep_spans=options.trace is not None)
    form, place, recipe = product.form, product.form.destination.place, product.recipe()
    if options.verify and form.writer.verify is Writer.verify:
        raise InputError("this form of result cannot be verified: leave verify out")

    if place and is_complete(product, recipe, options.overwrite):
        log.warning("%s is already complete, from the same inputs and options", place.name)
        place.tidy()
        _, plan = choose_plan(product, runtime, History())
        arrays, resumed = form.destination.open({}), plan.tile_count
    else:
        try:
            plan, arrays, resumed = _run(product, recipe, runtime, options, timeline)
        except NoDeviceStartedError:
            # The runtime now leaves those cards out. There may be others, or the CPU.
            return execute(product, runtime, options)
    stats = Stats.of(timeline.tally, time.perf_counter() - started, resumed)
    return form.result(
        Outcome(plan, stats, place.location if place else None, product.provenance(recipe, plan.tile[1])),
        arrays,
    )


def is_complete(product: Product, recipe: Recipe, overwrite: bool) -> bool:
    """Whether the result is stored already. If not, its place must be free to take it."""
    if (place := product.form.destination.place) is None:
        return False
    place.require_unrelated(location for source in product.sources for location in source.locations)
    digest = recipe_digest(recipe)
    if not overwrite and digest and (place.provenance() or {}).get("recipe") == digest:
        return True
    place.require_replaceable(overwrite)
    return False


def choose_plan(product: Product, runtime: Runtime, history: History) -> tuple[Product, Plan]:
    """One triangle where that is enough and fits the budgets. Unfinished work keeps its choice."""
    if history.triangle is not False and (half := product.on_triangle()):
        try:
            return half, runtime.plan(half, history)
        except BudgetError:
            # A triangle's tiles must be square, which unlike chunks can make very large.
            if history.triangle or not product.form.chunks:
                raise
    return product, runtime.plan(product, history)


def _run(
    product: Product, recipe: Recipe, runtime: Runtime, options: Options, timeline: Timeline
) -> tuple[Plan, dict[str, Any], int]:
    place = product.form.destination.place
    journal = place.journal.read() if place else b""
    history = _resumable(journal, recipe, product.form.destination.name, options.overwrite)
    product, plan = choose_plan(product, runtime, history)
    _require_room(product, plan, history)
    product = runtime.prepare(product, timeline)

    with (
        _claimed(place, journal, history, recipe) if place else nullcontext(Checkpoint(history)) as checkpoint
    ):
        try:
            writer = product.form.writer(product.form, plan.chunks, plan.host_budget)
            checkpoint.begin(recipe, runtime.settings(product), plan.tiling, product.triangle)
            with reporting(options.progress, *_work(product, plan, history)) as report:
                runtime.compute(
                    product, plan, writer, checkpoint, timeline, lambda: report(timeline.tally.counts["work"])
                )
        finally:
            if options.trace:
                write_trace(options.trace, timeline.tally)
        if recipe_digest(recipe) and (changes := differences(recipe, product.recipe())):
            raise StorageError(f"an input was changed during the run: {'; '.join(changes)}")
        try:
            claim = product.claim(plan.tile[1]) if options.verify else None
            runtime.call(_seal, product, writer, claim, product.provenance(recipe, plan.tile[1]))
        except VerificationError as error:
            _void(error, product, checkpoint)
            raise
        if place:
            place.publish(options.overwrite)
    return plan, product.form.destination.open(writer.arrays), len(history.finished) + history.summed_tiles


def _seal(budget: int, product: Product, writer: Writer, claim: Claim | None, provenance: Provenance) -> None:
    writer.assemble()
    if claim:
        writer.verify(claim, budget - product.held_bytes(budget))
    product.form.destination.seal(writer.arrays, provenance)


def _resumable(journal: bytes, recipe: Recipe, name: str, overwrite: bool) -> History:
    history = parse_journal(journal, name)
    if not history.has_work:
        return History()
    changes = differences(history.recipe, recipe) if history.recipe else ["its journal is damaged"]
    if not changes:
        log.warning(
            "resuming %s: %s tiles are done", name, f"{len(history.finished) + history.summed_tiles:,}"
        )
        return history
    if overwrite:
        return History()
    raise ResultExistsError(
        f"{name} has unfinished work from another job: {'; '.join(changes)}. "
        "Pass overwrite (--overwrite) to discard that work, or choose another out"
    )


@contextmanager
def _claimed(place: Place, journal: bytes, history: History, recipe: Recipe) -> Iterator[Checkpoint]:
    """After an error, say how to go on; and leave nothing behind where nothing was achieved."""
    with place.claimed():
        if place.journal.read() != journal:
            raise ResultExistsError(f"another run was writing {place.name} a moment ago: try again")
        try:
            if not history.has_work:
                place.discard_work()
            yield Journal(history, place)
        except BaseException as error:
            try:
                if recipe_digest(recipe) and parse_journal(place.journal.read(), place.name).has_work:
                    error.add_note(
                        f"Finished work is kept beside {place.name}: run the same command again to go on."
                    )
                else:
                    place.discard_work()
            except BlockmmError as cause:
                log.debug("could not look at the journal: %s", cause)
            raise


def _work(product: Product, plan: Plan, history: History) -> tuple[int, int]:
    """The multiply-adds in all, and those that earlier runs have done."""
    problem = plan.problem
    left = (Tile(*box, problem.region.depth) for box in Remainder(history.finished).of(product.region.box))
    total = problem.work(product.region)
    return total, total - sum(map(problem.work, left))


def _require_room(product: Product, plan: Plan, history: History) -> None:
    place = product.form.destination.place
    if place is None or (free := place.free_bytes()) is None:
        return
    total, done = _work(product, plan, history)
    # Saved sums are work done, but take none of the result's room.
    left = 1 if history.summed_depth else 1 - done / max(1, total)
    if product.form.stored_bytes(plan.chunks) * left > free:
        raise BudgetError(
            f"the result is {format_bytes(plan.bytes_written)}, and the disk of {place.name} has "
            f"{format_bytes(free)} free: make room, choose another disk, or keep less with topk and threshold"
        )


def _void(error: VerificationError, product: Product, checkpoint: Checkpoint) -> None:
    """Have the next run compute the damaged part again."""
    lines = zip((error.rows, error.columns), product.region.box, strict=True)
    wrong = Box(*(range(min(bad), max(bad) + 1) if bad else side for bad, side in lines))
    for box in {wrong, wrong.T} if product.triangle else {wrong}:
        checkpoint.record_wrong(box)
