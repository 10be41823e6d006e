"""This machine as a runtime."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from blockmm.errors import NoDeviceLeftError, NoDeviceStartedError, log
from blockmm.forms.base import Writer
from blockmm.kernels.switches import arithmetic
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.tiler import make_plan, repeat_plan
from blockmm.product import Product
from blockmm.runtime import learning, trial
from blockmm.runtime.base import Heartbeat, Passes, Runtime, T
from blockmm.runtime.fold import delivering
from blockmm.runtime.machine import Hardware
from blockmm.runtime.passes import LocalPasses
from blockmm.runtime.pipeline import run_tiles
from blockmm.runtime.remainder import Remainder
from blockmm.runtime.timeline import Timeline
from blockmm.sources.base import prepare_sources
from blockmm.storage.journal import Checkpoint, History


class LocalRuntime(Runtime):
    shares_callers_memory = True

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.host_budget = hardware, hardware.host_budget

    def settings(self, product: Product) -> str:
        options = self.hardware.options
        devices = options.devices and ",".join(options.devices)
        return repr((devices, options.device_memory, options.host_memory, product.forced_tile))

    def plan(self, product: Product, history: History) -> LocalPlan:
        for source in product.sources:
            if source.resident_bytes > self.host_budget:
                # Its own refusal says how to store it so that it streams.
                source.prepare(self.host_budget)
        machine, access = self.hardware.survey(
            product, self.held_bytes + product.held_bytes(self.host_budget)
        )
        problem = product.problem(history, access)
        machines = self.hardware.ways_to_divide(machine, product)
        if history.tiling and history.settings == self.settings(product):
            return repeat_plan(problem, history.tiling, *machines) or make_plan(problem, *machines)
        return make_plan(problem, *machines)

    def with_budget(self, host_budget: int) -> "LocalRuntime":
        """Only to plan with."""
        other = copy.copy(self)
        other.hardware = copy.copy(self.hardware)
        other.host_budget = other.hardware.host_budget = host_budget
        return other

    def prepare(self, product: Product, timeline: Timeline) -> Product:
        memory = self.host_budget - self.held_bytes - product.form.held_bytes(self.host_budget)
        with timeline.host_span("read", "statistics"):
            timeline.count("bytes_read", prepare_sources(product.sources, memory))
        return product

    def compute(
        self,
        product: Product,
        plan: Plan,
        writer: Writer,
        checkpoint: Checkpoint,
        timeline: Timeline,
        heartbeat: Heartbeat,
    ) -> None:
        assert isinstance(plan, LocalPlan)
        for lane in {lane.name: lane for lane in plan.machine.lanes}.values():
            if verdict := product.kernel.verdict(*plan.tile, lane):
                log.warning("%s %s", lane.name, verdict)
        tiles = Remainder(checkpoint.history.finished).tiles(plan.tiles(), plan.problem)
        before = timeline.tally.host_figures()
        start, cpu_start = time.perf_counter(), time.process_time()
        try:
            with (
                arithmetic(plan.machine.threads_per_lane),
                delivering(product, plan, writer, checkpoint, timeline) as receiver,
            ):
                run_tiles(
                    product, plan, tiles, receiver, timeline, heartbeat, partial(trial.admit, product.kernel)
                )
        except NoDeviceLeftError as error:
            if timeline.tally.counts["work"]:
                raise
            self.hardware.failed |= {lane.partition("#")[0]: reason for lane, reason in error.faults.items()}
            raise NoDeviceStartedError(error.faults) from error
        if timeline.tally.counts["suspensions"]:
            return  # its times say nothing of the machine
        seconds = time.perf_counter() - start
        learning.learn_lanes(product, plan, timeline.tally, seconds, time.process_time() - cpu_start)
        if self.hardware.is_measured:
            learning.learn_storage(product, plan, timeline.tally.host_figures() - before, seconds)

    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        prepare = partial(self.prepare, product, timeline)
        return LocalPasses(product, self.hardware, self.held_bytes, prepare, timeline, keeps)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.host_budget - self.held_bytes, *arguments)
