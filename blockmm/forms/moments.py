"""A form that keeps only the moments of each row of a product, which are taken on the device.

A *form* is a kind of result. Its *epilogue* runs on the device for each *strip*, a rectangle of the product.
The arithmetic is that of `matrix/moments.py`: float64 throughout, and squares of the deviations from the
strip's own means, so that a large mean cannot cancel them. That module also merges the strips' moments.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockmm.forms.base import Form, Strip, Writer, WriterSetup
from blockmm.forms.needs import Needs
from blockmm.kernels.tensors import bands
from blockmm.matrix.moments import PIECE_ENTRIES, SMALLEST_UNIT, Accumulator, Moments, Tallies
from blockmm.planning.coverage import Coverage
from blockmm.planning.machine import Processor
from blockmm.results.base import Outcome
from blockmm.store.journal import Finished
from blockmm.util.dtypes import FLOAT64, Array
from blockmm.util.geometry import Box

_FIGURES = 4 + len(Tallies._fields)  # for each row: its count, mean, squares and unit, and its tallies
_PASSES_OVER_MEMORY = 12  # that `_figures_of_rows` makes over a piece in float64
_PIECE_BYTES_PER_ENTRY = 8 + 8 + 1  # its values, a temporary and a mask
_VECTORS = 16  # that are alive at once, each with a float64 for every row of a piece
_PIECE_ENTRIES_ON_GPU = 1 << 24  # where a further launch costs more than the cache would save


class _MomentsNeeds(Needs):
    needs_whole_rows = False
    is_selective = True

    def download_bytes(self, rows: int, columns: int) -> int:
        return rows * _FIGURES * FLOAT64.itemsize

    def scratch_bytes(self, rows: int, columns: int) -> int:
        piece_entries = min(rows * columns, max(columns, _PIECE_ENTRIES_ON_GPU))
        vector_bytes = _VECTORS * rows * FLOAT64.itemsize
        return piece_entries * _PIECE_BYTES_PER_ENTRY + vector_bytes + 2 * self.download_bytes(rows, columns)

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def epilogue_seconds(self, rows: int, columns: int, lane: Processor) -> float:
        return _PASSES_OVER_MEMORY * rows * columns * FLOAT64.itemsize / lane.traits.memory_rate


class _MomentsWriter(Writer):
    """Merges the strips' moments into the form's accumulator, in the order in which they arrive.

    It need not wait for a tile to be committed: a strip leaves in one part, and so is put exactly once.
    """

    def __init__(self, form: "MomentsForm", setup: WriterSetup) -> None:
        super().__init__(form, setup)
        self._accumulator = form.accumulator
        self._lock = threading.Lock()

    def put(self, box: Box, parts: tuple[Array, ...]) -> int:
        count, mean, squares, unit, *tallies = parts[0]
        has_units = self._accumulator.moments.unit is not None
        with self._lock:
            self._accumulator.add(
                box, Moments(count, mean, squares, unit if has_units else None, Tallies(*tallies))
            )
        return 0

    def commit(self, box: Box) -> list[Finished]:
        return []


@dataclass(frozen=True, eq=False)
class MomentsForm(Form):
    """Adds the moments of each row to an accumulator in this process, and stores nothing."""

    accumulator: Accumulator  # for `Wanted(axis=1, has_tallies=True)`

    @property
    def options(self) -> dict[str, Any]:
        return {"form": "moments"}

    def needs(self, coverage: Coverage) -> Needs:
        return _MomentsNeeds(self.sums.shape.sides, self.sums.dtype, self.destination)

    def epilogue(self, strip: Strip) -> Iterator[tuple[Tensor, ...]]:
        """Yield one part, which has a row for each of the figures and a column for each row of the strip."""
        values = strip.sums
        height, width = values.shape
        has_units = self.accumulator.moments.unit is not None
        piece_entries = PIECE_ENTRIES if values.is_cpu else _PIECE_ENTRIES_ON_GPU
        figures = torch.empty((_FIGURES, height), dtype=torch.float64, device=values.device)
        for rows in bands(height, max(1, piece_entries // width)):
            figures[:, rows].copy_(_figures_of_rows(values[rows], has_units))
        yield (figures,)

    def writer(self, setup: WriterSetup) -> Writer:
        return _MomentsWriter(self, setup)

    def result(self, outcome: Outcome, arrays: dict[str, Any]) -> Outcome:
        return outcome


def _figures_of_rows(piece: Tensor, has_units: bool) -> Tensor:
    """Return the fields of `Moments` and then of `Tallies` for each row of a piece. NaN is left out.

    With `has_units`, a row is first divided by a power of two near its peak, lest its squares overflow.
    """
    values = piece.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    spare = torch.empty_like(values)
    is_nan = values.isnan()
    # Masks are summed as floats, since torch would otherwise make an integer copy of them.
    nans = spare.copy_(is_nan).sum(1)
    count = values.shape[1] - nans
    is_empty = count == 0
    # NaN becomes the infinity that cannot win. The other two arguments keep true infinities as they are.
    minimum = torch.nan_to_num(values, math.inf, math.inf, -math.inf, out=spare).amin(1)
    maximum = torch.nan_to_num(values, -math.inf, math.inf, -math.inf, out=spare).amax(1)
    minimum.masked_fill_(is_empty, math.nan)
    maximum.masked_fill_(is_empty, math.nan)
    values.nan_to_num_(0, math.inf, -math.inf)
    nonzero = spare.copy_(values).ne_(0).sum(1)

    unit = torch.ones_like(count)
    if has_units:
        # This is `moments.unit_for`: a magnitude over twice its mantissa is the power of two below it.
        peak = torch.maximum(-minimum, maximum).nan_to_num_(0, 1, 0).clamp_(min=float(SMALLEST_UNIT))
        unit = peak / (2 * torch.frexp(peak).mantissa)
        values.div_(unit[:, None])
    total = values.sum(1)
    divisor = count.clamp(min=1)
    mean = total / divisor
    values.sub_(mean[:, None]).masked_fill_(is_nan, 0)
    if piece.element_size() == FLOAT64.itemsize:
        # The mean of such wide values is rounded, which would pass for spread in a constant row.
        correction = values.sum(1) / divisor
        values.sub_(correction[:, None]).masked_fill_(is_nan, 0)
        mean += correction
    squares = values.square_().sum(1)
    return torch.stack([count, mean, squares, unit, nonzero, nans, total * unit, minimum, maximum])
