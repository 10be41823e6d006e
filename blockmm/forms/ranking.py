"""The best entries so far of some rows, on the host."""

import numpy as np

from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import Array, is_exact

NO_COLUMN = np.iinfo(np.int64).max
MERGING_BYTES = 80  # for each entry that is sorted at once


class Ranking:
    """Each row is sorted, with ties in the order of their columns. An entry that comes twice is kept once."""

    def __init__(self, rows: range, k: int, order: Order) -> None:
        self.rows, self._k, self._order = rows, k, order
        self.columns = np.full((len(rows), k), NO_COLUMN)
        self.values = np.zeros((len(rows), k), order.sums.dtype)
        self._cutoffs = np.full(len(rows), order.lowest, order.sums.dtype)

    def cutoffs(self, rows: slice, first_column: int) -> Array:
        """The score that an entry of these rows needs, if it lies in this column or a later one."""
        cutoffs, loses_ties = self._cutoffs[rows].copy(), self.columns[rows, -1] < first_column
        with np.errstate(all="ignore"):
            return np.where(
                loses_ties, cutoffs + 1 if is_exact(cutoffs.dtype) else np.nextafter(cutoffs, np.inf), cutoffs
            )

    def merge(self, rows: Array, columns: Array, values: Array, room: int) -> None:
        """`rows` are the result's, in ascending order. About `room` entries are sorted at a time."""
        rows = rows - self.rows.start
        if not (is_better := self._order.scores(values) >= self._cutoffs[rows]).all():
            rows, columns, values = rows[is_better], columns[is_better], values[is_better]
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        counts = np.diff(firsts, append=len(rows))
        # Rows with about as many new entries are padded alike, and sorted together.
        fewest, most = 0, max(4, self._k // 2)
        while fewest < counts.max(initial=0):
            alike = np.flatnonzero((counts > fewest) & (counts <= most))
            width = int(counts[alike].max(initial=0))
            for batch in bands(len(alike), max(1, room // (self._k + width))):
                starts = firsts[alike[batch]]
                sources = np.minimum(starts[:, None] + np.arange(width), len(rows) - 1)
                is_padding = np.arange(width) >= counts[alike[batch], None]
                self._insert(rows[starts], np.where(is_padding, NO_COLUMN, columns[sources]), values[sources])
            fewest, most = most, 4 * most

    def _insert(self, rows: Array, new_columns: Array, new_values: Array) -> None:
        k = self._k
        columns = np.hstack([self.columns.take(rows, 0), new_columns])
        values = np.hstack([self.values.take(rows, 0), new_values])
        _blank_repeats(columns)
        scores = np.where(columns == NO_COLUMN, self._order.lowest, self._order.scores(values))
        offsets = np.arange(0, scores.size, scores.shape[1])[:, None]
        best = scores.argsort(1)[:, : -k - 2 : -1] + offsets
        # That sort is the quick one, which breaks ties at will.
        ranked = scores.take(best)
        if len(tied := np.flatnonzero((ranked[:, 1:] == ranked[:, :-1]).any(1))):
            best[tied] = np.lexsort((-columns[tied], scores[tied]))[:, : -k - 2 : -1] + offsets[tied]
        self.columns[rows], self.values[rows] = columns.take(best[:, :k]), values.take(best[:, :k])
        self._cutoffs[rows] = ranked[:, k - 1]

    def entries_in(self, rows: slice, columns: range) -> tuple[Array, Array, Array]:
        """The rows, columns and values of those that are among the best just now."""
        own = self.columns[rows]
        found = np.flatnonzero((own >= columns.start) & (own < columns.stop))
        return self.rows[rows].start + found // self._k, own.take(found), self.values[rows].take(found)

    def complete(self, self_column: int | None) -> None:
        """Once a row has seen all its numbers, the entries that it still lacks are its first NaNs."""
        for row in np.flatnonzero(self.columns[:, -1] == NO_COLUMN):
            is_empty = self.columns[row] == NO_COLUMN
            is_free = np.ones(self._k + 2, bool)
            own = (
                []
                if self_column is None or self.rows[row] + self_column < 0
                else [self.rows[row] + self_column]
            )
            is_free[np.minimum([*self.columns[row], *own], self._k + 1)] = False
            self.columns[row, is_empty] = np.flatnonzero(is_free)[: is_empty.sum()]
            self.values[row, is_empty] = np.nan


def _blank_repeats(columns: Array) -> None:
    """Of a column that a row has twice, the second."""
    ascending = np.sort(columns)
    repeats = (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] != NO_COLUMN)
    if repeats.any():
        rows = np.flatnonzero(repeats.any(1))
        row, place = np.nonzero(repeats[rows])
        columns[rows[row], columns[rows].argsort(stable=True)[row, place + 1]] = NO_COLUMN
