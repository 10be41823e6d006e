"""Passes on this machine over a matrix that is read, as one in a file or in memory is.

A *pass* multiplies the matrix by a thin *block* of vectors, one *band* of whole rows at a time. A *lane* is
one pipeline of work on one device. A *reduced* precision rounds the operands to a narrower type.
"""

from dataclasses import replace
from functools import partial

from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.matrix.kept import require_same_process
from blockmm.matrix.matrix import Matrix
from blockmm.planning.pass_plan import PassPlan, plan_passes
from blockmm.planning.problem import Problem
from blockmm.product import Product
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.passes.band_lane import BandLane
from blockmm.runtime.passes.band_store import BandStore
from blockmm.runtime.passes.lane_passes import LanePasses
from blockmm.runtime.staging import staged_passes
from blockmm.store.journal import History
from blockmm.util.dtypes import DType


def problem_of_passes(problem: Problem, product: Product) -> Problem:
    """Adapt a product's planning problem to passes, which keep bands in a type of their own."""
    is_reduced = product.kernel.arithmetic.precision in REDUCED_UNITS
    # A band that is kept as it is stored is converted as it is multiplied, so a CPU needs no copy of it.
    is_usable_in_place = not is_reduced or problem.a.is_usable_in_place
    a = replace(problem.a, panel_bytes=_band_dtype(product).itemsize, is_usable_in_place=is_usable_in_place)
    # The block is not read from storage, so A stands in for the second operand.
    return replace(problem, a=a, b=a)


def _band_dtype(product: Product) -> DType:
    """Return the type of bands on a device: the stored one, unless a reduced precision rounds them anyway."""
    if product.kernel.arithmetic.precision in REDUCED_UNITS:
        return product.kernel.upload("a").dtype
    return product.streamed("a").dtype


class LocalPasses(LanePasses):
    """Reads a matrix band by band, and keeps as much of it in memory as the budgets allow."""

    def _plan(self) -> tuple[PassPlan, BandStore]:
        product = self._product
        entries = len(product.region.rows) * len(product.region.depth)
        bytes_to_keep = entries * _band_dtype(product).itemsize if self._keeps else 0
        machine, access = self._hardware.describe_for(product, self._reserved_bytes, bytes_to_keep)
        problem = problem_of_passes(product.problem(History(), access), product)
        plan = plan_passes(problem, machine, self._keeps)
        if self._keeps:
            plan = staged_passes(product, plan, self._hardware)
        self._store = BandStore(product, plan, self._timeline)
        return plan, self._store

    def _new_lane(self, lane: DeviceLane, index: int) -> BandLane:
        return BandLane(lane, self.plan, index, _band_dtype(self._product), self._store)

    def as_matrix(self) -> Matrix:
        """Return the matrix as an operand for other products, which takes the kept rows from memory."""
        require_same_process(self._process)
        with self._lock:
            self._require_ready()
            if bands := self._store.unread_kept_bands():
                monitor = Monitor()
                load = partial(self._store.load, bands, monitor.check)
                self._group.run_tasks({"loader": load}, monitor, lambda: None)
            matrix = self._store.as_matrix()
            self._change_detector.require_unchanged()
        return matrix

    def _is_quicker_without_a_thread(self) -> bool:
        """Tell whether the matrix is one band in memory, where a thread could cost as much as the product."""
        rows = self._product.region.rows
        lanes = self._group.lanes
        is_one_cpu = len(lanes) == 1 and lanes[0].processor.traits.is_synchronous
        return is_one_cpu and self.plan.band_rows >= len(rows) and not self._store.needs_reading(rows)
