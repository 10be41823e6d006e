"""Passes over a matrix on this machine, by lanes that last from one pass to the next."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace
from functools import lru_cache

import numpy as np

from blockmm.errors import InputError, LaneFault, StorageError, log
from blockmm.kernels.band import Direction
from blockmm.kernels.base import Kernel
from blockmm.kernels.engine import REDUCED_UNITS
from blockmm.kernels.prologue import with_arithmetic
from blockmm.kernels.switches import arithmetic
from blockmm.kernels.tensors import bands
from blockmm.matrix.kept import require_same_process
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import check_unchanged_quickly, resident_bytes
from blockmm.planning.pass_plan import PassPlan, plan_passes, workspace_bytes
from blockmm.planning.problem import Problem
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat, Passes
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.monitor import Monitor, forget_locals
from blockmm.runtime.passes.band_lane import BandLane, Pass
from blockmm.runtime.passes.band_store import BandStore
from blockmm.runtime.tiles.pipeline import HEARTBEAT_SECONDS, lane_names
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import History
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import cut

_QUICK_LOOK_SECONDS = 0.05  # a slower look at the input, as at a store of many chunks, is not taken each time
_WORK_PER_LOOK = 50


def _kept_dtype(product: Product) -> DType:
    """As stored, unless a reduced precision rounds it anyway."""
    kernel = product.kernel
    return (
        product.streamed("a").dtype
        if kernel.arithmetic.precision not in REDUCED_UNITS
        else kernel.upload("a").dtype
    )


def problem_of_passes(problem: Problem, product: Product) -> Problem:
    dtype = _kept_dtype(product)
    is_borrowed = product.kernel.arithmetic.precision not in REDUCED_UNITS or problem.a.is_usable_in_place
    a = replace(problem.a, panel_bytes=dtype.itemsize, is_usable_in_place=is_borrowed)
    return replace(problem, a=a, b=a)


class LocalPasses(Passes):
    def __init__(
        self,
        product: Product,
        hardware: Hardware,
        held_bytes: int,
        prepare: Callable[[], object],
        timeline: Timeline,
        keeps: bool,
    ) -> None:
        self._product, self._hardware, self._timeline, self._keeps = product, hardware, timeline, keeps
        self._reserved = held_bytes + sum(resident_bytes(source) for source in product.sources)
        self._prepare, self._is_prepared = prepare, False
        self._lock, self._process = threading.RLock(), os.getpid()
        self._fingerprint, self._looked_at, self._look_seconds = product.a.fingerprint(), 0.0, 0.0
        self._equip()

    def _equip(self) -> None:
        """Nothing is touched yet: neither a card nor a page."""
        product, timeline = self._product, self._timeline
        dtype, rows = _kept_dtype(product), product.region.rows
        nbytes = len(rows) * len(product.region.depth) * dtype.itemsize
        machine, access = self._hardware.survey(product, self._reserved, to_keep=nbytes if self._keeps else 0)
        plan = self.plan = plan_passes(
            problem_of_passes(product.problem(History(), access), product), machine, self._keeps
        )
        self._store = BandStore(product, plan, timeline)
        names = lane_names([lane.name for lane in machine.lanes])
        self._lanes = [
            BandLane(*each, dtype, self._store, timeline)
            for each in zip(names, machine.lanes, plan.lanes, plan.resident_bands, strict=True)
        ]
        self._deal(list(cut(rows, plan.band_rows)))
        self._widest = lru_cache(8)(lambda kernel: _widest_block(plan, kernel))
        self._finalizer = weakref.finalize(self, _release, self._lanes, self._store, self._process)
        self._finalizer.atexit = False

    def _deal(self, unowned: list[range]) -> None:
        """For good, so that sums repeat. Cards keep the last bands, since the host keeps the first."""
        for band in sorted(unowned, key=lambda band: -band.start):
            roomy = [lane for lane in self._lanes if len(lane.to_keep) < lane.room]
            lane = min(
                roomy or self._lanes, key=lambda lane: (len(lane.bands) + 1) / lane.processor.rate("float32")
            )
            lane.bands.append(band)
            if roomy:
                lane.to_keep.add(band)
        for lane in self._lanes:
            lane.bands.sort(key=lambda band: band.start)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def _require_ready(self) -> None:
        if not self._finalizer.alive:
            raise InputError("the operator is closed: use it within its with block, or make another")
        if not self._is_prepared:
            self._prepare()
            self._is_prepared = True

    def as_matrix(self) -> Matrix:
        require_same_process(self._process)
        with self._lock:
            self._require_ready()
            matrix = self._store.as_matrix()
            self._require_same_input()
        return matrix

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
    ) -> Array:
        require_same_process(self._process)
        region, kernel = self._product.region, self._kernel(block.dtype)
        rows = region.rows if rows is None else rows
        block = np.require(block, kernel.arithmetic.accumulator_dtype, ["C", "A"])
        out = np.zeros((len(rows if direction == "forward" else region.depth), block.shape[1]), block.dtype)
        with self._lock:
            self._require_ready()
            with arithmetic(self.plan.machine.threads_per_lane):
                for columns in bands(block.shape[1] if len(block) and len(out) else 0, self._widest(kernel)):
                    job = Pass(
                        direction,
                        kernel,
                        block[:, columns],
                        rows,
                        len(region.depth),
                        out[:, columns],
                        lambda: None,
                    )
                    while not self._has_passed(job, heartbeat):
                        pass
            self._require_same_input()
        return np.conjugate(out, out=out) if direction == "gram" and out.dtype.kind == "c" else out

    def _kernel(self, dtype: DType) -> Kernel:
        kernel = self._product.kernel
        summed = np.result_type(kernel.arithmetic.accumulator_dtype, dtype)
        if kernel.arithmetic.precision != "full" or summed == kernel.arithmetic.accumulator_dtype:
            return kernel
        return with_arithmetic(
            kernel, replace(kernel.arithmetic, panel_dtype=summed, accumulator_dtype=summed)
        )

    def _has_passed(self, job: Pass, heartbeat: Heartbeat) -> bool:
        """False if a device was lost, whose bands have gone to the others."""
        if self.plan.band_rows >= len(self._product.region.rows) and self._is_one_cpu:
            # Handing one band to another thread and back could take as long as multiplying it.
            _add_up(job, [self._lanes[0].run_here(job)])
            return True
        monitor = Monitor()
        running = {lane: lane.submit(job._replace(require_going=monitor.check)) for lane in self._lanes}
        try:
            pending = {*running.values()}
            while pending:
                done, pending = wait(pending, HEARTBEAT_SECONDS, FIRST_EXCEPTION)
                for error in filter(None, (future.exception() for future in done)):
                    forget_locals(error)
                    if not isinstance(error, LaneFault):
                        raise error
                heartbeat()
        except BaseException:
            monitor.stop()
            wait(running.values())
            raise
        if faults := {
            lane: str(future.exception()) for lane, future in running.items() if future.exception()
        }:
            self._replace(faults)
            return False
        _add_up(job, [future.result() for future in running.values()])
        return True

    @property
    def _is_one_cpu(self) -> bool:
        return len(self._lanes) == 1 and self._lanes[0].processor.traits.is_synchronous

    def _replace(self, faults: dict[BandLane, str]) -> None:
        for lane, reason in faults.items():
            log.warning("%s is left out, and the others take its part of the matrix: %s", lane.name, reason)
            self._hardware.failed[lane.processor.name] = reason
            self._lanes.remove(lane)
            lane.close().result()
        if self._lanes:
            self._deal([band for lane in faults for band in lane.bands])
        else:
            self._finalizer()
            self._equip()

    def _require_same_input(self) -> None:
        matrix, start = self._product.a, time.monotonic()
        is_dear = check_unchanged_quickly(matrix.source) or self._look_seconds > _QUICK_LOOK_SECONDS
        if not self._fingerprint or (
            is_dear and start < self._looked_at + _WORK_PER_LOOK * self._look_seconds
        ):
            return
        if matrix.fingerprint() != self._fingerprint:
            raise StorageError(f"{matrix.name} was changed since it was opened")
        self._looked_at, self._look_seconds = start, time.monotonic() - start


def _add_up(job: Pass, parts: list[Array | None]) -> None:
    for sums in parts:
        if sums is not None:
            with np.errstate(all="ignore"):
                np.add(job.out, sums, out=job.out)


def _widest_block(plan: PassPlan, kernel: Kernel) -> int:
    """One that leaves half of each lane's workspace for the rows."""
    columns, length = plan.block_bytes // kernel.arithmetic.accumulator_bytes, plan.problem.extents[1]
    for lane, memory in zip(plan.machine.lanes, plan.lanes, strict=True):
        while (
            columns > 1
            and 2
            * workspace_bytes(kernel, kernel.arithmetic.accumulator_bytes, True, 1, length, columns, lane)
            > memory.workspace
        ):
            columns //= 2
    return columns


def _release(lanes: list[BandLane], store: BandStore, process: int) -> None:
    if os.getpid() != process:
        return
    released = [lane.close() for lane in lanes]
    store.close()
    # The collector may run this on a lane's own thread.
    if not threading.current_thread().name.startswith("blockmm"):
        wait(released)
