"""A form of result that the package knows nothing of: each row's logsumexp."""

import numpy as np

from blockmm.forms.base import Form
from blockmm.forms.needs import Needs
from blockmm.forms.row_bands import RowBandWriter
from blockmm.results.dense import Result
from blockmm.store.destination import WHOLE


class LogSumExpWriter(RowBandWriter):
    def __init__(self, form, setup):
        super().__init__(form, setup)
        self.create_by_row(WHOLE, form.sums.dtype)

    def new_state(self, rows):
        return np.full(len(rows), -np.inf)

    def put(self, box, parts):
        for totals, in_band, in_strip in self.states(box.rows):
            totals[in_band] = np.logaddexp(totals[in_band], parts[0][in_strip])
        return parts[0].nbytes

    def final_arrays(self, totals):
        return {WHOLE: totals[:, None]}


class LogSumExp(Form):
    options = property(lambda self: {"form": "logsumexp"})

    def needs(self, coverage):
        return Needs(self.sums.shape.sides, self.sums.dtype, self.destination)

    def epilogue(self, strip):
        yield (strip.sums.logsumexp(1),)

    def writer(self, setup):
        return LogSumExpWriter(self, setup)

    def result(self, outcome, arrays):
        return Result(**vars(outcome), array=arrays[WHOLE], kept=(True, False))
