"""What is kept of a finished strip of a tile. It is chosen on the device, and only it is downloaded."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from blockmm.geometry import Box
from blockmm.kernels.tensors import bands
from blockmm.planning.machine import Processor

_GROUP = 64
_HOST_ENTRIES_A_SECOND, _CARD_ENTRIES_A_SECOND = 4e9, 1e11


class Selection(ABC):
    """The planner's `SelectionNeeds`, and the selecting itself."""

    is_dense = False
    merges_rows = False

    @abstractmethod
    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        """Dense tensors, for the sink that matches this selection."""

    @abstractmethod
    def selected_bytes(self, rows: int, columns: int) -> int: ...

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return 0

    def seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return 0.0


def _scan_seconds(entries: float, lane: Processor) -> float:
    return entries / (_HOST_ENTRIES_A_SECOND if lane.on_host else _CARD_ENTRIES_A_SECOND)


@dataclass(frozen=True)
class Everything(Selection):
    item_bytes: int
    is_dense = True

    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        return (strip,)

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * self.item_bytes


@dataclass(frozen=True)
class Largest(Selection):
    """The `count` largest entries of each row, as (columns, values), in no order."""

    item_bytes: int
    count: int
    merges_rows = True

    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        candidates = self._candidates(strip)
        if candidates is None:
            positions = _best(strip, self.count)
        else:
            positions = candidates.gather(1, _best(strip.gather(1, candidates), self.count))
        return positions + box.columns.start, strip.gather(1, positions)

    def _candidates(self, strip: Tensor) -> Tensor | None:
        """The best entries lie in the groups with the best maxima, which are far quicker to find."""
        rows, width = strip.shape
        grouped = width // _GROUP * _GROUP
        if grouped < 4 * _GROUP * (self.count + 1):
            return None
        maxima = strip[:, :grouped].unflatten(1, (-1, _GROUP)).amax(2)
        if maxima.isnan().any():
            return None
        members = _best(maxima, self.count)[:, :, None] * _GROUP + torch.arange(_GROUP, device=strip.device)
        ungrouped = torch.arange(grouped, width, device=strip.device).expand(rows, -1)
        return torch.cat([members.flatten(1), ungrouped], dim=1)

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * min(self.count, columns) * (8 + self.item_bytes)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return (
            (rows + 8) * columns * (4 + self.item_bytes) + 6 * self.selected_bytes(rows + 1, columns) + 16_384
        )

    def seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return _scan_seconds(rows * (columns + 20 * min(columns, _GROUP * self.count)), lane)


def _best(scores: Tensor, count: int) -> Tensor:
    """Ascending positions of each row's `count` best scores: ties go to the first, and NaN comes last."""
    rows, width = scores.shape
    if count >= width:
        return torch.arange(width, device=scores.device).repeat(rows, 1)
    values, positions = scores.topk(count + 1)
    positions = positions[:, :count]
    # topk ranks NaN first and breaks ties at will. Only rows where that could matter are sorted in full.
    in_doubt = ((values[:, count - 1] == values[:, count]) | values[:, 0].isnan()).nonzero()[:, 0]
    for batch in bands(len(in_doubt), max(1, rows // 8)):
        order = _descending_order(scores.index_select(0, in_doubt[batch]))
        positions.index_copy_(0, in_doubt[batch], order[:, :count])
    return positions.sort(dim=1).values


def _descending_order(scores: Tensor) -> Tensor:
    """Overwrites `scores`. CUDA sorts a NaN whose sign bit is set first, so every NaN is made positive."""
    scores.neg_()
    if scores.is_floating_point():
        scores.masked_fill_(scores.isnan(), math.nan)
    return scores.argsort(dim=1, stable=True)


@dataclass(frozen=True)
class AtLeast(Selection):
    """The entries that reach `minimum`, as (flat positions within the strip, values)."""

    item_bytes: int
    minimum: float
    absolute: bool
    least_offset: int | None  # keep only entries whose column exceeds their row by this much

    def select(self, strip: Tensor, box: Box) -> tuple[Tensor, ...]:
        minimum = self.minimum
        if not strip.is_floating_point():
            # Against a float, torch would compare in float32.
            minimum = math.ceil(max(-(2**63) + 1, min(2**63 - 1, minimum)))
        passes = strip >= minimum
        if self.absolute:
            passes |= strip <= -minimum
        if self.least_offset is not None:
            passes.triu_(self.least_offset + box.rows.start - box.columns.start)
        positions = passes.view(-1).nonzero().view(-1)
        return positions, strip.take(positions)

    def selected_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * (8 + self.item_bytes)

    def scratch_bytes(self, rows: int, columns: int) -> int:
        return 2 * rows * columns + self.selected_bytes(rows, columns) + 4096

    def seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return _scan_seconds(2 * rows * columns, lane)
