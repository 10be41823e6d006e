"""Plan and compute products on this machine, and learn its rates from each run.

`Runtime` states the contract of each method. A *lane* is one pipeline of work on one device, and a *tiling*
is how a plan cuts the product into the tiles that lanes compute.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from blockmm.errors import NoDeviceLeftError, NoDeviceStartedError
from blockmm.forms.base import Writer
from blockmm.kernels.switches import run_settings
from blockmm.matrix.queries import prepare_sources, resident_bytes, stored_source
from blockmm.matrix.source import Source
from blockmm.planning.fitting import plan_for_tiling
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.search import make_plan
from blockmm.product import Product
from blockmm.runtime.address_space import start_libraries
from blockmm.runtime.base import Heartbeat, Passes, Runtime, T
from blockmm.runtime.hardware import rate_updates, self_test
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.passes.opening import PassOpener
from blockmm.runtime.tiles.pipeline import run_tiles
from blockmm.runtime.tiles.remainder import Remainder
from blockmm.runtime.tiles.split_k import delivering
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.util.budget import Budget
from blockmm.util.system import return_freed_memory


class LocalRuntime(Runtime):
    """The runtime of a call without a cluster, and of each worker in a cluster."""

    shares_callers_memory = True

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.budget = Budget(hardware.host_budget)
        # Statistics of an array in memory are not cached, but hold for the length of a call.
        self._prepared: WeakSet[Source] = WeakSet()

    def settings(self, product: Product) -> str:
        options = self.hardware.options
        devices = options.devices and ",".join(options.devices)
        return repr((devices, options.device_memory, options.host_memory, product.forced_tile))

    def plan(self, product: Product, history: History) -> LocalPlan:
        """Plan for the host memory that the inputs and the result leave, with any way to divide the CPU."""
        for source in map(stored_source, product.sources):
            # Resident bytes are those of an input that cannot be read in parts, and must be loaded whole.
            if resident_bytes(source) > self.budget.total_bytes:
                # This raises the source's own refusal, which says how to store it so that it streams.
                prepare_sources([source], self.budget.total_bytes)
        reserved_bytes = self.budget.reserved_bytes + product.held_bytes(self.budget.total_bytes)
        machine, access = self.hardware.describe_for(product, reserved_bytes)
        problem = product.problem(history, access)
        machines = self.hardware.ways_to_divide(machine, product)
        # A resumed run keeps its tiling if it can, so that its bits are those of an uninterrupted one.
        if history.tiling and history.settings == self.settings(product):
            return plan_for_tiling(problem, history.tiling, *machines) or make_plan(problem, *machines)
        return make_plan(problem, *machines)

    def with_budget(self, host_budget: int) -> "LocalRuntime":
        """Return this runtime with another host budget, to see what could be planned with that."""
        other = copy.copy(self)
        other.hardware = copy.copy(self.hardware)
        other.hardware.host_budget = host_budget
        other.budget = Budget(host_budget, self.budget.reserved_bytes)
        return other

    def prepare(self, product: Product, timeline: Timeline) -> Product:
        """Load the inputs that cannot stream, and measure any means and scales, in the free memory."""
        memory = self.budget.free_bytes - product.needs.held_bytes(self.budget.total_bytes)
        sources = [source for source in product.sources if source not in self._prepared]
        memory -= sum(resident_bytes(source) for source in product.sources if source in self._prepared)
        with timeline.host_span("read", "statistics"):
            timeline.count("bytes_read", prepare_sources(sources, memory))
        self._prepared.update(sources)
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
        """Run the unfinished tiles, and then correct the recorded rates by how long they took."""
        assert isinstance(plan, LocalPlan)
        self.hardware.notices.give(product.kernel, plan.tile, plan.machine)
        tiles = Remainder(checkpoint.history.finished).tiles(plan.tiles(), plan.problem)
        if 2 * plan.host_bytes > self.budget.free_bytes:
            # What was freed after decoding, or by an earlier product, would lie beside this run's buffers.
            return_freed_memory()
        figures_before = timeline.tally.host_figures()
        start = time.perf_counter()
        cpu_start = time.process_time()
        try:
            with run_settings(plan.machine.threads_per_lane):
                start_libraries(plan.machine)
                with delivering(product, plan, writer, checkpoint, timeline) as receiver:
                    run_tiles(product, plan, tiles, receiver, timeline, heartbeat, self_test.check_lane)
        except NoDeviceLeftError as error:
            if timeline.tally.counts["work"]:
                raise
            # No GPU did any work, so the driver can try again with other devices.
            self.hardware.leave_out(error.faults)
            raise NoDeviceStartedError(error.faults) from error
        if timeline.tally.counts["suspensions"]:
            return  # The process was stopped for a while, so its times say nothing of the machine.
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start
        rate_updates.update_device_rates(product, plan, timeline.tally, seconds, cpu_seconds)
        if self.hardware.measures_storage:
            figures = timeline.tally.host_figures() - figures_before
            rate_updates.update_storage_rates(product, plan, figures, seconds)

    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        prepare = partial(self.prepare, timeline=timeline)
        return PassOpener(self.hardware, self.budget.reserved_bytes, prepare, timeline, keeps).open(product)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.budget.free_bytes, *arguments)
