"""One whole run: refuse what cannot work, resume what was begun, compute, check, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

from blockmm.errors import (
    BlockmmError,
    BudgetError,
    NoDeviceLeftError,
    ResultExistsError,
    StorageError,
    VerificationError,
    log,
)
from blockmm.geometry import Box, Tile
from blockmm.operations.order import Order, differences, recipe_digest
from blockmm.operations.progress import ProgressOption, reporting
from blockmm.operations.remainder import Remainder
from blockmm.operations.stats import Stats, write_trace
from blockmm.planning.plan import Plan
from blockmm.scheduler.timeline import Timeline
from blockmm.sinks.journal import History, Journal, parse_journal
from blockmm.units import format_bytes


class Executor(Protocol):
    """This machine, or a cluster."""

    def settings(self, order: Order) -> str:
        """Equal for two runs that should use the same tiling."""

    def plan(self, order: Order, history: History) -> Plan:
        """From headers alone; touches no device."""

    def without(self, faults: dict[str, str]) -> "Executor":
        """One that leaves out the lanes that failed."""

    def prepare(self, order: Order, timeline: Timeline) -> Order: ...

    def execute(
        self,
        order: Order,
        plan: Plan,
        history: History,
        journal: Journal,
        timeline: Timeline,
        heartbeat: Callable[[], None],
    ) -> None: ...

    def finish(self, order: Order, verify: bool, longest_sum: int) -> Order:
        """Assemble the result and, if asked, verify it."""


@dataclass(frozen=True)
class Conduct:
    """The options that change neither the numbers nor the tiling."""

    overwrite: bool = False
    verify: bool = False
    progress: ProgressOption = None
    trace: Path | None = None


def run(order: Order, executor: Executor, conduct: Conduct) -> tuple[Any, Plan, Stats]:
    started = time.perf_counter()
    timeline = Timeline(keep_spans=conduct.trace is not None)
    place = order.sink.place
    place.require_unrelated(location for source in order.sources for location in source.locations)
    recipe = order.recipe()
    if not conduct.overwrite and is_complete(order, recipe):
        log.warning("%s is already complete, from the same inputs and options", place.name)
        place.tidy()
        plan = executor.plan(order, History())
        return (
            order.sink.open(),
            plan,
            Stats.of(timeline.tally, time.perf_counter() - started, plan.tile_count),
        )

    place.require_replaceable(conduct.overwrite)
    journal_content = place.read_journal()
    history = _resumable(parse_journal(journal_content, place.name), recipe, place.name, conduct.overwrite)
    plan = executor.plan(order, history)
    _require_room(order, plan, history)
    order = executor.prepare(order, timeline)
    with place.claimed():
        if place.read_journal() != journal_content:
            raise ResultExistsError(f"another run was writing {place.name} a moment ago: try again")
        faults = None
        try:
            _compute_and_publish(order, executor, conduct, recipe, history, plan, timeline)
        except BaseException as error:
            _advise(error, order, recipe)
            if not isinstance(error, NoDeviceLeftError) or timeline.tally.counts["work"]:
                raise
            faults = error.faults
        finally:
            if conduct.trace:
                write_trace(conduct.trace, timeline.tally)
    if faults:
        # No card even started. There may be others, or the CPU.
        return run(order, executor.without(faults), conduct)
    resumed = len(history.finished) + history.summed_tiles
    return order.sink.open(), plan, Stats.of(timeline.tally, time.perf_counter() - started, resumed)


def is_complete(order: Order, recipe: dict[str, Any]) -> bool:
    digest = recipe_digest(recipe)
    return digest is not None and (order.sink.place.provenance() or {}).get("recipe") == digest


def _resumable(history: History, recipe: dict[str, Any], name: str, overwrite: bool) -> History:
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


def _require_room(order: Order, plan: Plan, history: History) -> None:
    sink, whole = order.sink, order.job.whole.box
    area = attrgetter("upper_area" if order.job.triangle else "area")
    left = sum(map(area, Remainder(history.finished).of(whole))) / max(1, area(whole))
    needed, free = int(sink.stored_bytes(plan.chunks) * left), sink.place.free_bytes()
    if free is not None and sink.place.location and needed > free:
        hint = "; topk and threshold keep only the large entries" if order.job.selection.is_dense else ""
        raise BudgetError(
            f"the result is {format_bytes(plan.bytes_written)}, and the disk of {sink.place.name} has "
            f"{format_bytes(free)} free: make room or choose another disk{hint}"
        )


def _compute_and_publish(
    order: Order,
    executor: Executor,
    conduct: Conduct,
    recipe: dict[str, Any],
    history: History,
    plan: Plan,
    timeline: Timeline,
) -> None:
    sink, journal = order.sink, Journal(order.sink.place)
    if not history.has_work:
        sink.place.discard_work()
    sink.start(plan.chunks)
    journal.begin(recipe, executor.settings(order), plan.tiling)

    whole = order.job.whole
    wanted = order.job.problem(sink.output, whole)
    total = wanted.work(whole)
    unsummed = range(history.summed_depth, whole.depth.stop)
    resumed = total - sum(
        wanted.work(Tile(*box, unsummed)) for box in Remainder(history.finished).of(whole.box)
    )
    with reporting(conduct.progress, total, resumed) as report:
        executor.execute(
            order, plan, history, journal, timeline, lambda: report(timeline.tally.counts["work"])
        )

    if recipe_digest(recipe) and (changes := differences(recipe, order.recipe())):
        raise StorageError(f"an input was changed during the run: {'; '.join(changes)}")
    try:
        order = executor.finish(order, conduct.verify, order.longest_sum(plan))
    except VerificationError as error:
        lines = zip((error.rows, error.columns), whole.box, strict=True)
        wrong = Box(*(range(min(bad), max(bad) + 1) if bad else side for bad, side in lines))
        for box in {wrong, wrong.T if order.job.triangle else wrong}:
            journal.record_wrong(box)
        raise
    order.sink.seal(order.provenance(recipe, plan))
    sink.place.publish(conduct.overwrite)


def _advise(error: BaseException, order: Order, recipe: dict[str, Any]) -> None:
    """Say how to go on; and leave nothing behind where nothing was achieved."""
    place = order.sink.place
    try:
        if recipe_digest(recipe) and parse_journal(place.read_journal(), place.name).has_work:
            error.add_note(f"Finished work is kept beside {place.name}: run the same command again to go on.")
        else:
            place.discard_work()
    except BlockmmError as cause:
        log.debug("could not look at the journal: %s", cause)
