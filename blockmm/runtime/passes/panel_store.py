"""Where passes over a product that is never stored find its operands on the host.

A *panel* is some whole rows of A, or some whole columns of B, which are its *lines*. A *lane* is the pipeline
of one device.
"""

import threading
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from blockmm.kernels.panels import PanelStatistics, PanelTransform
from blockmm.matrix.queries import zero_copy_view
from blockmm.planning.fused_passes import FusedPassPlan
from blockmm.product import Product
from blockmm.runtime.timeline import Timeline
from blockmm.util.arrays import as_tensor
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, Side


class PanelKey(NamedTuple):
    side: Side
    lines: range


class PanelStore:
    """Reads the operands' panels for all the lanes, and keeps the first ones for good, as many as fit."""

    def __init__(self, product: Product, plan: FusedPassPlan, timeline: Timeline) -> None:
        self._product = product
        self._plan = plan
        self._timeline = timeline
        self._kept: dict[PanelKey, Array] = {}
        self._shared_transform: PanelTransform | None = None
        self._lock = threading.Lock()
        self._reading: defaultdict[PanelKey, threading.Lock] = defaultdict(threading.Lock)
        self._has_one_operand = plan.problem.same_source and product.kernel.upload(
            "a"
        ) == product.kernel.upload("b")

    def key(self, side: Side, lines: range) -> PanelKey:
        """Name a panel. Where B is A's transpose, one panel serves both."""
        return PanelKey("a" if self._has_one_operand else side, lines)

    def holds(self, key: PanelKey) -> bool:
        """Tell whether a panel stays in host memory."""
        return key in self._kept or self._product.streamed(key.side).layout.is_zero_copy

    def values(self, key: PanelKey) -> Array:
        """Return a panel as (lines × depth), whichever way it is stored."""
        with self._lock:
            reading = self._reading[key]
        # Lanes that want the same panel at once read it only once.
        with reading:
            values = self._kept.get(key)
            if values is None:
                values = self._read(key)
                with self._lock:
                    if len(self._kept) < self._plan.host_rows // self._plan.band_rows:
                        self._kept[key] = values
        return values if self._rows_follow_depth(key.side) else values.T

    def _read(self, key: PanelKey) -> Array:
        source = self._product.streamed(key.side)
        box = self._stored_box(key)
        if source.layout.is_zero_copy:
            with zero_copy_view(source, box) as values:
                return values
        values = np.empty(box.shape, source.dtype)
        with self._timeline.host_span("read", "readers"):
            for piece in source.layout.pieces(box, self._plan.readers.entries):
                source.read(piece, values[piece.within(box)])
        self._timeline.count("bytes_read", values.nbytes)
        return values

    def transform(self, key: PanelKey) -> PanelTransform | None:
        """Return the transform that the kernel is to apply to a panel, if there is one."""
        if self._product.kernel.traits.inspects_pairs:
            return self._transform_of_all_pairs()
        transform = self._product.panel_transform(key.side, self._stored_box(key))
        return transform.T if transform and not self._rows_follow_depth(key.side) else transform

    def _transform_of_all_pairs(self) -> PanelTransform | None:
        """Return what the kernel chooses for the first pair of panels.

        A panel that stays on a device meets every other, so all must have the transform of one pair.
        """
        if self._shared_transform is None:
            region = self._product.region
            keys = [self.key(side, region.lines(side)[: self._plan.band_rows]) for side in ("a", "b")]
            found: list[PanelStatistics] = self._product.kernel.inspect(
                [as_tensor(self.values(key)) for key in keys]
            )
            self._shared_transform = found[0].transform
        return self._shared_transform

    def _rows_follow_depth(self, side: Side) -> bool:
        return self._plan.problem.operand(side).rows_follow_depth

    def _stored_box(self, key: PanelKey) -> Box:
        box = Box(key.lines, self._product.region.depth)
        return box if self._rows_follow_depth(key.side) else box.T

    def close(self) -> None:
        self._kept.clear()
