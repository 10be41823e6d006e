"""Drive passes over a matrix on this machine, by lanes that last from one pass to the next.

A *pass* multiplies the matrix by a thin *block* of vectors, one *band* of whole rows at a time. A *lane* is
one pipeline of work on one device. A subclass says where bands come from: storage, or a product.
"""

import os
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from blockmm.errors import InputError, NoDeviceLeftError, StorageError, log
from blockmm.forms.anomalies import Anomaly
from blockmm.kernels.band import Direction
from blockmm.kernels.base import Kernel
from blockmm.kernels.prologue import with_arithmetic
from blockmm.kernels.switches import run_settings
from blockmm.matrix.kept import require_same_process
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import check_unchanged_quickly, resident_bytes
from blockmm.planning.pass_plan import PassPlan
from blockmm.product import Product
from blockmm.runtime.address_space import start_libraries
from blockmm.runtime.base import Heartbeat, Passes
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.hardware import self_test
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.lane_group import LaneGroup
from blockmm.runtime.monitor import Monitor
from blockmm.runtime.notices import has_finite_entries, overflow_notice, underflow_notice
from blockmm.runtime.passes.band_lane import BlockTooWide
from blockmm.runtime.passes.band_pass import Pass
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import cut
from blockmm.util.ranges import all_finite, scaled

# A fingerprint that takes longer than this, as that of a store of many chunks does, is not taken after every
# pass, but only once this many times its own duration has gone by.
_QUICK_FINGERPRINT_SECONDS = 0.05
_WORK_PER_FINGERPRINT = 50
_MEMORY_TO_SCAN = 4 << 20

# Makes a product's operands ready to be read, which may mean measuring or loading them.
Prepare = Callable[[Product], object]


class PassLane(Protocol):
    """One lane's share of the bands. `BandLane` describes each member."""

    lane: DeviceLane
    bands: list[range]

    @property
    def has_room(self) -> bool: ...
    def assign(self, band: range) -> None: ...
    def max_columns(self, kernel: Kernel) -> int: ...
    def run(self, job: Pass) -> Array | None: ...
    def drop_bands(self) -> None: ...


class HostStore(Protocol):
    """What the lanes share on the host."""

    def close(self) -> None: ...


class LanePasses(Passes):
    """Multiplies one matrix by block after block, and keeps as much of it in memory as the budgets allow.

    Each band belongs to one lane for good, and the lanes' sums are added in a fixed order, so that results
    are reproducible. If a lane is lost, its bands go to the others, and the pass starts again. If all are
    lost, the passes are planned anew for whatever devices are left.
    """

    def __init__(
        self,
        product: Product,
        hardware: Hardware,
        reserved_bytes: int,
        prepare: Prepare,
        timeline: Timeline,
        keeps: bool,
    ) -> None:
        """`prepare` is called before the matrix is first read. Unless it `keeps`, every pass reads it all."""
        self._product = product
        self._hardware = hardware
        self._reserved_bytes = reserved_bytes + sum(resident_bytes(source) for source in product.sources)
        self._prepare = prepare
        self._is_prepared = False
        self._timeline = timeline
        self._keeps = keeps
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._change_detector = _ChangeDetector(product.a)
        self._reported: set[Anomaly] = set()
        self._plan_lanes()

    @abstractmethod
    def _plan(self) -> tuple[PassPlan, HostStore]:
        """Plan the passes, and make what the lanes will share on the host."""

    @abstractmethod
    def _new_lane(self, lane: DeviceLane, index: int) -> PassLane:
        """Make the plan's lane number `index`."""

    def _plan_lanes(self) -> None:
        """Plan the passes and make their lanes, without touching a GPU or a page of memory."""
        self.plan, store = self._plan()
        machine = self.plan.machine
        self._group = LaneGroup(machine, self._timeline, self_test.check_lane, "its part of the matrix")
        self._lanes = {lane.name: self._new_lane(lane, index) for index, lane in enumerate(self._group.lanes)}
        self._has_unassigned_bands = True
        # This frees the lanes and the store once, on `close` or on garbage collection. Its `alive` means
        # "open".
        self._finalizer = weakref.finalize(self, _release, self._group, self._lanes, store, self._process)
        self._finalizer.atexit = False

    @property
    def matrix(self) -> Matrix:
        return self._product.a

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def _require_ready(self) -> None:
        """Refuse if the passes are closed, and prepare the matrix if this is its first use."""
        if not self._finalizer.alive:
            raise InputError("the operator is closed: use it within its with block, or make another")
        if not self._is_prepared:
            with run_settings(self.plan.machine.threads_per_lane):
                start_libraries(self.plan.machine)
            self._prepare(self._product)
            self._is_prepared = True

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
        sums_squares: bool = False,
    ) -> Array:
        """Multiply as `Passes.run` says. A block that is too wide for the buffers takes several passes."""
        require_same_process(self._process)
        region = self._product.region
        rows = region.rows if rows is None else rows
        kernel = self._kernel_for(block.dtype)
        given_block = block
        block, has_vanished = scaled(given_block, 1, kernel.arithmetic.accumulator_dtype)
        block = np.require(block, requirements=["C", "A"])
        height = len(rows) if direction == "forward" else len(region.depth)
        out = np.zeros((height, block.shape[1]), block.dtype)
        with self._lock:
            self._require_ready()
            columns_done = 0
            while block.size and out.size and columns_done < block.shape[1]:
                self._assign_bands(kernel)
                width = min(lane.max_columns(kernel) for lane in self._lanes.values())
                columns = slice(columns_done, columns_done + width)
                squares: list[float] | None = [] if sums_squares and not columns_done else None
                job = Pass(
                    direction,
                    kernel,
                    block[:, columns],
                    rows,
                    len(region.depth),
                    out[:, columns],
                    Monitor(),
                    squares,
                )
                if self._try_pass(job, heartbeat):
                    columns_done += width
                    # Sorting keeps the sum from depending on the order in which the lanes finished.
                    self._timeline.tally.sum_of_squares += sum(sorted(squares or ()))
            self._change_detector.require_unchanged()
            self._report_range(given_block, out, has_vanished)
        if direction == "gram" and out.dtype.kind == "c":
            np.conjugate(out, out=out)  # Lanes compute Aᵀ conj(A V), which needs no conjugate of A.
        return out

    def _report_range(self, block: Array, out: Array, has_vanished: bool) -> None:
        """Tell the user of the first pass that overflows, and of the first that underflows."""
        if Anomaly.NOT_FINITE not in self._reported and not all_finite(out) and all_finite(block):
            self._reported.add(Anomaly.NOT_FINITE)
            # The lanes hold the budget, so the matrix is read in small pieces.
            if has_finite_entries(self._product.a, _MEMORY_TO_SCAN):
                log.warning("%s", overflow_notice(out.dtype))
        has_underflow = has_vanished or self._timeline.tally.counts[Anomaly.TINY_SUMS]
        if has_underflow and Anomaly.TINY_SUMS not in self._reported:
            self._reported.add(Anomaly.TINY_SUMS)
            log.warning("%s", underflow_notice(out.dtype))

    def _kernel_for(self, block_dtype: DType) -> Kernel:
        """Return the product's kernel, widened as NumPy would promote if the block's type is the wider."""
        kernel = self._product.kernel
        promoted = np.result_type(kernel.arithmetic.accumulator_dtype, block_dtype)
        if kernel.arithmetic.precision != "full" or promoted == kernel.arithmetic.accumulator_dtype:
            return kernel
        widened = replace(kernel.arithmetic, panel_dtype=promoted, accumulator_dtype=promoted)
        return with_arithmetic(kernel, widened)

    def _assign_bands(self, kernel: Kernel) -> None:
        """Give each band that has no lane to the one that would finish it first in the kernel's arithmetic.

        Lanes that can keep a band come first. They get the last bands, since the host keeps the first.
        """
        # If every lane was lost, the passes are planned anew without those devices.
        if not self._lanes:
            self._finalizer()
            self._plan_lanes()
        if not self._has_unassigned_bands:
            return
        lanes = list(self._lanes.values())
        rates = {lane: lane.lane.processor.rate(kernel.unit(lane.lane.processor)) for lane in lanes}
        assigned = {band for lane in lanes for band in lane.bands}
        for band in reversed(list(cut(self._product.region.rows, self.plan.band_rows))):
            if band not in assigned:
                candidates = [lane for lane in lanes if lane.has_room] or lanes
                min(candidates, key=lambda lane: (len(lane.bands) + 1) / rates[lane]).assign(band)
        for lane in lanes:
            lane.bands.sort(key=lambda band: band.start)
        self._has_unassigned_bands = False

    def _try_pass(self, job: Pass, heartbeat: Heartbeat) -> bool:
        """Run a pass into `job.out`. Return False if it must run again, because the lanes have changed."""
        sides = self.plan.band_rows, job.row_length, job.block.shape[1]
        self._hardware.notices.give(job.kernel, sides, self.plan.machine)
        sums: dict[str, Array | None] = {}

        def work(lane: DeviceLane) -> None:
            sums[lane.name] = self._lanes[lane.name].run(job)

        try:
            with run_settings(self.plan.machine.threads_per_lane):
                if self._is_quicker_without_a_thread():
                    # The caller's own modes of torch must not reach the product.
                    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                        work(self._group.lanes[0])
                else:
                    self._group.run(work, self._forget_lane, job.monitor, heartbeat)
                    heartbeat()
        except (BlockTooWide, NoDeviceLeftError):
            return False
        if self._has_unassigned_bands:  # A lane was lost during the pass, so its rows are missing.
            return False
        for name in self._lanes:
            if (part := sums[name]) is not None:
                with np.errstate(all="ignore"):
                    np.add(job.out, part, out=job.out)
        return True

    def _is_quicker_without_a_thread(self) -> bool:
        """Tell whether a pass is so short that the only lane should work on the caller's thread."""
        return False

    def _forget_lane(self, lane: DeviceLane) -> None:
        """Drop a lost lane, so that its bands are dealt out again and later plans leave its device out."""
        self._has_unassigned_bands = True
        self._hardware.leave_out(self._group.faults)
        self._lanes.pop(lane.name).drop_bands()


class _ChangeDetector:
    """Notices a change to a matrix's files, after which the kept bands would disagree with the others."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._fingerprint = matrix.fingerprint()
        self._compared_at = 0.0
        self._comparing_seconds = 0.0

    def require_unchanged(self) -> None:
        """Raise if the matrix has changed.

        A source's quick check runs every time. The full fingerprint is compared only now and then if there is
        such a check, or if it is slow to take. A matrix in memory has none.
        """
        start = time.monotonic()
        had_quick_check = check_unchanged_quickly(self._matrix.source)
        may_wait = had_quick_check or self._comparing_seconds > _QUICK_FINGERPRINT_SECONDS
        is_due = start >= self._compared_at + _WORK_PER_FINGERPRINT * self._comparing_seconds
        if not self._fingerprint or (may_wait and not is_due):
            return
        if self._matrix.fingerprint() != self._fingerprint:
            raise StorageError(f"{self._matrix.name} was changed since it was opened")
        self._compared_at = start
        self._comparing_seconds = time.monotonic() - start


def _release(group: LaneGroup, lanes: dict[str, PassLane], store: HostStore, process: int) -> None:
    """Free all that passes hold. A forked process has none of their threads or devices, and does nothing."""
    if os.getpid() != process:
        return
    for lane in lanes.values():
        lane.drop_bands()
    store.close()
    # The garbage collector may call this on one of our own threads, for which a lane may be waiting.
    group.close(wait=not threading.current_thread().name.startswith("blockmm"))
