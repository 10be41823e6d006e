"""Plan and compute a region of a product on this machine."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import StorageError, log
from blockmm.geometry import Tile
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.switches import arithmetic
from blockmm.operations import selftest
from blockmm.operations.order import Order
from blockmm.operations.receivers import Delivery, Fold, OnTopOf
from blockmm.operations.remainder import Remainder
from blockmm.operations.resources import Resources
from blockmm.operations.unpublished import verify_unpublished
from blockmm.planning.plan import Plan
from blockmm.planning.problem import Problem
from blockmm.planning.tiler import make_plan, repeat_plan
from blockmm.scheduler.job import Receiver
from blockmm.scheduler.run import run_tiles
from blockmm.scheduler.timeline import Timeline
from blockmm.sinks.journal import History, Journal, sum_key
from blockmm.sinks.place import Place


def problem_of(order: Order, region: Tile, history: History) -> Problem:
    output = order.sink.output
    scratch = output.scratch_per_entry + order.epilogue.scratch_per_entry(order.job.kernel.accumulator_dtype)
    output = replace(output, scratch_per_entry=scratch, chunks=history.chunks or output.chunks)
    unsummed = range(max(region.depth.start, history.summed_depth), region.depth.stop)
    return order.job.problem(output, region._replace(depth=unsummed), order.tile)


def read_sums(order: Order, key: str) -> Array:
    return (
        order.sink.place.read(key, aside=True)
        .view(order.job.kernel.accumulator_dtype)
        .reshape(order.job.whole.box.shape)
    )


def write_sums(place: Place, key: str, sums: Array) -> None:
    place.write(key, sums.reshape(-1).view(np.uint8), aside=True)


@dataclass(frozen=True)
class Local:
    resources: Resources
    held_bytes: int = 0  # of the host budget, by the caller

    def settings(self, order: Order) -> str:
        resources = self.resources
        return repr((resources.devices, resources.device_memory, resources.host_memory, order.tile))

    def plan(self, order: Order, history: History, region: Tile | None = None) -> Plan:
        problem = problem_of(order, region or order.job.whole, history)
        budget = self.resources.host_budget()
        for source in order.sources:
            if source.resident_bytes > budget:
                # It knows best what to do instead.
                source.prepare(budget)
        machine = self.resources.machine(order.job, order.reserved_bytes + self.held_bytes)
        same_settings = history.settings == self.settings(order)
        if history.tiling and same_settings and (plan := repeat_plan(problem, machine, history.tiling)):
            return plan
        if history.summed_depth:
            saved_bytes = order.job.whole.box.area * order.job.kernel.accumulator_bytes
            machine = self.resources.machine(order.job, order.reserved_bytes + saved_bytes)
        return make_plan(problem, machine)

    def without(self, faults: dict[str, str]) -> "Local":
        cards = {lane.partition("#")[0]: reason for lane, reason in faults.items()}
        return replace(self, resources=replace(self.resources, failed={**self.resources.failed, **cards}))

    def prepare(self, order: Order, timeline: Timeline) -> Order:
        memory = self.resources.host_budget() - order.sink.reserved_bytes
        for source in order.sources:
            with timeline.host_span("read", "statistics"):
                timeline.count("bytes_read", source.prepare(memory))
            memory -= source.resident_bytes
        return order

    def execute(
        self,
        order: Order,
        plan: Plan,
        history: History,
        journal: Journal,
        timeline: Timeline,
        heartbeat: Callable[[], None],
    ) -> None:
        def save(sums: Array, depth: int, tiles: int) -> None:
            write_sums(order.sink.place, sum_key(depth), sums)
            journal.record_sum(depth, tiles)

        delivery = Delivery(order, plan, timeline, journal.record_finished)
        compute(
            order, plan, history, delivery, timeline, heartbeat, save if order.sink.place.location else None
        )

    def finish(self, order: Order, verify: bool, longest_sum: int) -> Order:
        order.sink.assemble()
        if verify:
            verify_unpublished(order, longest_sum, self.resources.host_budget() - order.reserved_bytes)
        return order


def compute(
    order: Order,
    plan: Plan,
    history: History,
    receiver: Receiver,
    timeline: Timeline,
    heartbeat: Callable[[], None],
    save: Callable[[Array, int, int], None] | None = None,
) -> None:
    """Hand `receiver` the complete sums of whatever `history` leaves of the plan's region."""
    problem, remainder = plan.problem, Remainder(history.finished)
    saved = None
    if history.summed_depth:
        saved = read_sums(order, sum_key(history.summed_depth))[problem.region.box.slices]
    fold = None
    if plan.splits_depth:
        boxes = [tile.box for tile in remainder.tiles(_first_span(plan), problem)]
        receiver = fold = Fold(plan, boxes, saved, receiver, save)
    elif saved is not None:
        receiver = OnTopOf(saved, problem.region.box, receiver)
    kernel = order.job.kernel
    if kernel.precision in REDUCED_UNITS:
        for name in {lane.name for lane in plan.machine.lanes if kernel.precision not in lane.rates}:
            log.warning(
                "%s has no %s units: its operands are rounded so, for no gain in speed",
                name,
                kernel.precision,
            )
    tiles = remainder.tiles(plan.tiles(), problem)
    try:
        with arithmetic(tf32=kernel.precision == "tf32", threads=plan.machine.threads_per_lane):
            run_tiles(order.job, plan, tiles, receiver, timeline, heartbeat, partial(selftest.admit, kernel))
    except BaseException:
        if fold:
            with suppress(StorageError):
                fold.save()
        raise


def _first_span(plan: Plan) -> Iterator[Tile]:
    return takewhile(lambda tile: tile.depth.start == plan.problem.region.depth.start, plan.tiles())
