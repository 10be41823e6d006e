"""One lane's share of a matrix: the bands that it multiplies in every pass, and those that it keeps.

A *lane* is one pipeline of work on one device. A *pass* multiplies the matrix by a thin *block* of vectors,
one *band* of whole rows at a time. A *slot* is a buffer on the device for one band, the *workspace* holds the
kernel's temporaries, and the *store* supplies the bands on the host.
"""

from bisect import bisect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from blockmm.devices.base import Buffer
from blockmm.errors import BudgetError, log
from blockmm.kernels.base import Kernel
from blockmm.planning.memory import LaneMemory
from blockmm.planning.pass_memory import workspace_bytes
from blockmm.planning.pass_plan import PassPlan, plan_passes
from blockmm.runtime.device_lane import MIN_SHARE_OF_PLANNED, DeviceLane, LaneBuffers
from blockmm.runtime.passes.band_pass import BandPass, LoadedBand, Pass
from blockmm.runtime.passes.band_store import BandReader, BandStore
from blockmm.runtime.passes.squares import sum_of_squares
from blockmm.runtime.tile_check import Sample
from blockmm.util.arrays import as_tensor
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import cut, overlap, within


class BlockTooWide(Exception):
    """A lane got smaller buffers than planned, so the pass must start again with fewer columns."""


class BandLane:
    """Brings a lane's bands to its device in each pass, unless they have stayed there.

    It takes its buffers in its first pass. If the planned ones do not fit, it takes smaller ones, keeps no
    band, and multiplies each band in several parts.
    """

    def __init__(self, lane: DeviceLane, plan: PassPlan, index: int, dtype: DType, store: BandStore) -> None:
        """It is the plan's lane number `index`, and uploads bands in `dtype`."""
        self.lane = lane
        self.bands: list[range] = []  # in order
        self._plan = plan  # that its buffers follow
        self._index = index
        self._dtype = dtype
        self._store = store
        self._max_kept = plan.resident_bands[index]
        self._to_keep: set[range] = set()
        self._kept: dict[range, LoadedBand] = {}
        self._read_buffers = store.new_buffers()
        self._buffers: LaneBuffers | None = None
        self._max_columns: dict[Kernel, int] = {}

    @property
    def has_room(self) -> bool:
        """Whether its device could keep one more band."""
        return len(self._to_keep) < self._max_kept

    def assign(self, band: range) -> None:
        """Take on a band for good, and keep it on the device if there is room."""
        if self.has_room:
            self._to_keep.add(band)
        self.bands.append(band)

    def max_columns(self, kernel: Kernel) -> int:
        """Return the width of the widest block that fits, and leaves half of the workspace for the rows."""
        if kernel not in self._max_columns:
            sum_bytes = kernel.arithmetic.accumulator_bytes
            length = self._plan.problem.extents[1]

            def needed_bytes(columns: int) -> int:
                """Return twice the workspace for one row of the matrix, converted to the sums' type."""
                return 2 * workspace_bytes(kernel, sum_bytes, True, 1, length, columns, self.lane.processor)

            # `block_bytes` is the room for one row of the block.
            widths = range(1, self._plan.block_bytes // sum_bytes + 1)
            self._max_columns[kernel] = max(1, bisect(widths, self._memory.workspace, key=needed_bytes))
        return self._max_columns[kernel]

    def run(self, job: Pass) -> Array | None:
        """Multiply this lane's rows of a pass. Return its sums, if the pass has any and the lane has rows."""
        wanted = {band: rows for band in self.bands if (rows := overlap(band, job.rows))}
        if not wanted:
            return None
        # Squares are summed on the host, so a pass that wants them takes no band from the device.
        absent = [band for band, rows in wanted.items() if rows not in self._kept or job.squares is not None]
        # Reading goes on while the device starts.
        with self._store.reading(absent, self._read_buffers, self._to_keep) as reader:
            self.lane.start(job.kernel)
            self._buffers = self._buffers or self._allocate()
            if job.block.shape[1] > self.max_columns(job.kernel):
                raise BlockTooWide
            running = BandPass(job, self.lane, self._buffers, sum(map(len, wanted.values())))
            for band, rows in wanted.items():
                if rows in self._kept and job.squares is None:
                    running.add(self._kept[rows])
                else:
                    self._load_and_add(job, band, rows, reader, running)
            return running.finish()

    def drop_bands(self) -> None:
        """Let go of all the host memory that it holds or points into."""
        self._kept.clear()
        self._read_buffers.clear()

    @property
    def _memory(self) -> LaneMemory:
        return self._plan.lanes[self._index]

    def _allocate(self) -> LaneBuffers:
        """Allocate the planned buffers, or else those of a smaller plan, which it then follows."""
        plan, buffers = self.lane.allocate(self._plans_to_try())
        if plan is not self._plan:
            log.warning(
                "%s has less free memory than planned, and takes fewer rows at a time", self.lane.name
            )
            self._plan = plan
            self._max_columns.clear()
            self._keep_no_more()
        return buffers

    def _plans_to_try(self) -> Iterator[tuple[PassPlan, LaneMemory]]:
        """Yield the plan, and then plans for ever less memory, each with this lane's buffers in it."""
        planned = self._plan
        yield planned, self._memory
        budget = self._memory.device_bytes
        while budget >= MIN_SHARE_OF_PLANNED * self._memory.device_bytes:
            lanes = (replace(self.lane.processor, memory=budget),) * len(planned.lanes)
            try:
                smaller = plan_passes(planned.problem, replace(planned.machine, lanes=lanes), keeps=False)
            except BudgetError:
                return
            yield smaller, smaller.lanes[self._index]
            budget //= 2

    def _keep_no_more(self) -> None:
        """Keep the bands that are on the device already, and give up on all others."""
        self._to_keep = set(self._kept)
        self._max_kept = len(self._kept)

    def _load_and_add(
        self, job: Pass, band: range, rows: range, reader: BandReader, running: BandPass
    ) -> None:
        """Take a band from the host, and give these of its rows to the pass, in parts that fit a slot."""
        with ExitStack() as holding:
            values = holding.enter_context(reader.take(band))
            for part in cut(rows, self._plan.band_rows):
                entries = values[within(part, band)]
                if job.squares is not None:
                    job.squares.append(sum_of_squares(entries, self._store.transform(part), job.block.dtype))
                loaded = self._kept.get(part) or self._load(job.kernel, part, entries)
                if part.stop == rows.stop and not self.lane.link.is_zero_copy:
                    holding.close()  # All is copied, so the next read need not wait for the product.
                running.add(loaded)

    def _load(self, kernel: Kernel, rows: range, values: Array) -> LoadedBand:
        """Upload some rows, and keep them if they are a band that is to stay on the device."""
        slot = self._slot_for(rows)
        tensor = as_tensor(values)
        (statistics,) = self.lane.inspect(kernel, [tensor], [self._store.transform(rows)])
        panel = self.lane.upload_panel(kernel, tensor, statistics, self._dtype, slot)
        # The host checks the products by a few rows and columns, which it must copy while it has the band.
        sampled_rows = Sample.of(values, rows, statistics)
        sampled_columns = Sample.of(values.T, range(values.shape[1]), statistics.T)
        loaded = LoadedBand(rows, panel, slot, sampled_rows, sampled_columns)
        # A band that is multiplied where the store keeps it needs no slot, so keeping it here is free.
        is_in_place = panel.values is tensor and panel.parameters is None
        if rows in self._to_keep or (is_in_place and self._store.holds(rows)):
            self._kept[rows] = loaded
        return loaded

    def _slot_for(self, rows: range) -> Buffer:
        """Return a new buffer for a band that is to be kept, or else the next of those that take turns."""
        if rows in self._to_keep:
            if slot := self.lane.allocate_if_free(self._memory.slots["a"].nbytes):
                return slot
            log.warning("%s has less free memory than planned, and keeps less of the matrix", self.lane.name)
            self._keep_no_more()
        assert self._buffers
        return next(self._buffers.slots["a"])
