"""A form of result that the package knows nothing of: each row's logsumexp."""

from dataclasses import dataclass

import numpy as np

from blockmm.forms.base import Form, Writer
from blockmm.results.base import Outcome
from blockmm.store.destination import WHOLE, ArraySpec
from blockmm.store.journal import Finished
from blockmm.util.geometry import Box, ResultShape, cut_on_grid, within


@dataclass(frozen=True, repr=False, eq=False)
class RowTotals(Outcome):
    values: object


class LogSumExpWriter(Writer):
    def __init__(self, form, layout):
        super().__init__(form, layout)
        (self._height, self._width), self._band = form.sums.shape.sides, layout.chunks[0]
        spec = ArraySpec(
            ResultShape((self._height, 1), (True, False)), form.sums.dtype, (self._band, 1), ("row", "")
        )
        self.create(WHOLE, spec)
        self._totals, self._seen = np.full(self._height, -np.inf), np.zeros(self._height, int)

    def put(self, box, parts):
        rows = box.slices[0]
        with self.lock:
            self._totals[rows] = np.logaddexp(self._totals[rows], parts[0])
        return parts[0].nbytes

    def commit(self, box):
        finished = []
        with self.lock:
            self._seen[box.slices[0]] += len(box.columns)
            for band in cut_on_grid(range(self._height), self._band):
                rows = within(band, range(0))
                if box.overlap(Box(band, box.columns)).area and (self._seen[rows] == self._width).all():
                    manifest = self.arrays[WHOLE].write(Box(band, range(1)), self._totals[rows, None])
                    finished.append(Finished(Box(band, range(self._width)), manifest))
        return finished


@dataclass(frozen=True)
class LogSumExp(Form):
    needs_whole_rows = True
    writer = LogSumExpWriter

    @property
    def options(self):
        return {"form": "logsumexp"}

    def select(self, strip):
        yield (strip.sums.logsumexp(1),)

    def selected_bytes(self, rows, columns):
        return rows * self.sums.dtype.itemsize

    def scratch_bytes(self, rows, columns):
        return 2 * rows * columns * self.sums.dtype.itemsize

    def result(self, outcome, arrays):
        return RowTotals(**vars(outcome), values=arrays[WHOLE])
