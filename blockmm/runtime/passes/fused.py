"""Passes on this machine over a product that is never stored, but computed on the devices in each.

A *pass* multiplies the product by a thin *block* of vectors. A *lane* is one pipeline of work on one device,
and a *form* turns each *strip*, a rectangle of the product's sums, into something else.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from blockmm.forms.base import Form, Strip, Writer, WriterSetup
from blockmm.forms.mapped import MappedForm
from blockmm.forms.needs import Needs
from blockmm.kernels.band import Direction
from blockmm.kernels.base import Arithmetic, Kernel
from blockmm.kernels.gemm import FloatGemm
from blockmm.lazy.factored import Factored
from blockmm.options import Options
from blockmm.planning.coverage import Coverage
from blockmm.planning.fused_passes import FusedPassPlan, plan_fused_passes
from blockmm.product import Product
from blockmm.results.base import Outcome
from blockmm.runtime.base import Heartbeat
from blockmm.runtime.device_lane import DeviceLane
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.passes.fused_lane import FusedLane
from blockmm.runtime.passes.lane_passes import LanePasses, Prepare
from blockmm.runtime.passes.panel_store import PanelStore
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Finished, History
from blockmm.util.dtypes import Array, DType
from blockmm.util.geometry import Box


class FusedPasses(LanePasses):
    """Computes a lazy matrix tile by tile from its operands, which stay on the devices where they fit."""

    def __init__(
        self,
        product: Product,
        parts: Factored,
        hardware: Hardware,
        reserved_bytes: int,
        prepare: Prepare,
        timeline: Timeline,
    ) -> None:
        """`product` is that of the lazy matrix and a block, and `parts` are those of the lazy matrix."""
        options = Options(precision=product.kernel.arithmetic.precision, metric=parts.metric.name)
        form = partial(MappedForm.of, entry_map=parts.entry_map, form=_EntriesForm)
        self._tiled = hardware.fitted(Product.of(parts.a, parts.b, None, options, form))
        # It is the lazy matrix's operands that are read, so they are what must be prepared.
        super().__init__(
            product, hardware, reserved_bytes, lambda _: prepare(self._tiled), timeline, keeps=True
        )

    def _plan(self) -> tuple[FusedPassPlan, PanelStore]:
        tiled, hardware = self._tiled, self._hardware
        held_bytes = tiled.needs.held_bytes(hardware.host_budget)
        machine, access = hardware.describe_for(tiled, self._reserved_bytes + held_bytes)
        # Much of the work is elementwise, which lanes of one thread each do best.
        machine = hardware.ways_to_divide(machine, tiled)[-1]
        # `PanelStore` reads a file's panels into arrays, and never maps them.
        access = {side: each._replace(can_be_mapped=False) for side, each in access.items()}
        problem = tiled.problem(History(), access)
        is_symmetric = tiled.on_triangle() is not None
        self._fused_plan = plan_fused_passes(
            problem, machine, len(self._product.region.columns), is_symmetric
        )
        self._store = PanelStore(tiled, self._fused_plan, self._timeline)
        return self._fused_plan, self._store

    def _new_lane(self, lane: DeviceLane, index: int) -> FusedLane:
        shape = self._fused_plan.shape
        writer = self._tiled.writer(WriterSetup((shape.rows, shape.columns), self._hardware.host_budget))
        return FusedLane(lane, self._tiled, self._fused_plan, index, self._store, writer)

    def _kernel_for(self, block_dtype: DType) -> Kernel:
        """Return the kernel that multiplies by the block. A reduced precision is only for the tiles."""
        dtype = super()._kernel_for(block_dtype).arithmetic.accumulator_dtype
        return FloatGemm(Arithmetic(dtype, dtype))

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
        sums_squares: bool = False,
    ) -> Array:
        """Multiply as `Passes.run` says. A Gram pass computes the product twice."""
        shape = self._fused_plan.shape
        self._hardware.notices.give(
            self._tiled.kernel, (shape.rows, shape.depth, shape.columns), self.plan.machine
        )
        if direction != "gram":
            return super().run(direction, block, rows, heartbeat, sums_squares)
        image = super().run("forward", block, rows, heartbeat, sums_squares)
        return np.conjugate(super().run("backward", image.conj(), rows, heartbeat))


class _EntriesNeeds(Needs):
    """Asks for no memory, since the entries stay where they were computed."""

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return 0

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0


class _NoWriter(Writer):
    """Stores nothing. It exists so that `MappedWriter` can wrap it, and supply the map's operands."""

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        return 0

    def commit(self, box: Box) -> list[Finished]:
        return []


@dataclass(frozen=True, eq=False)
class _EntriesForm(Form):
    """Yields the entries as they are. The lane uses them on its device, so nothing is ever stored."""

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def needs(self, coverage: Coverage) -> Needs:
        return _EntriesNeeds(self.sums.shape.sides, self.sums.dtype, self.destination)

    def accepts_triangle(self, is_symmetric: bool) -> bool:
        return is_symmetric

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        yield (strip.sums,)

    def writer(self, setup: WriterSetup) -> Writer:
        return _NoWriter(self, setup)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome:
        return outcome
