"""Keep, on the host, the k best entries that each row has seen so far."""

import numpy as np

from blockmm.forms.diagonal import Diagonal
from blockmm.forms.order import Order
from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import Array, is_exact

NO_COLUMN = np.iinfo(np.int64).max  # marks a place in a ranking that is still empty
MERGING_BYTES = 80  # for each entry that is sorted at once


class Ranking:
    """The `columns` and `values` of the k best entries of some rows of C.

    Each row is sorted best first, with ties in the order of their columns, so that the result does not depend
    on the order in which entries arrive. An entry that arrives twice, as after a lost lane, is kept once.
    """

    def __init__(self, rows: range, k: int, order: Order) -> None:
        self.rows = rows
        self.columns = np.full((len(rows), k), NO_COLUMN)
        self.values = np.zeros((len(rows), k), order.sums.dtype)
        self._k = k
        self._order = order
        self._cutoffs = np.full(len(rows), order.lowest, order.sums.dtype)  # each row's k-th best score

    def cutoffs(self, rows: slice, first_column: int) -> Array:
        """Return the score that an entry of these rows needs, if it lies in this column or a later one."""
        cutoffs = self._cutoffs[rows]
        # Ties go to the lower column, so an entry to the right of the k-th best must beat it.
        loses_ties = self.columns[rows, -1] < first_column
        with np.errstate(all="ignore"):
            just_above = cutoffs + 1 if is_exact(cutoffs.dtype) else np.nextafter(cutoffs, np.inf)
        return np.where(loses_ties, just_above, cutoffs)

    def merge(self, rows: Array, columns: Array, values: Array, max_entries: int) -> None:
        """Add entries, whose `rows` are ascending positions in C, sorting about `max_entries` at a time."""
        rows = rows - self.rows.start
        is_good_enough = self._order.scores(values) >= self._cutoffs[rows]
        if not is_good_enough.all():
            rows, columns, values = rows[is_good_enough], columns[is_good_enough], values[is_good_enough]
        row_starts = np.flatnonzero(np.diff(rows, prepend=-1))
        counts = np.diff(row_starts, append=len(rows))

        # Rows with about as many new entries are padded to one width, so that one call sorts them all.
        # Each round takes the rows with over `fewest` and up to `most` of them. The bounds are heuristics.
        fewest = 0
        most = max(4, self._k // 2)
        while fewest < counts.max(initial=0):
            alike = np.flatnonzero((counts > fewest) & (counts <= most))
            width = int(counts[alike].max(initial=0))
            for batch in bands(len(alike), max(1, max_entries // (self._k + width))):
                starts = row_starts[alike[batch]]
                # Each row takes `width` entries from its start on. Those beyond its own become empty places.
                sources = np.minimum(starts[:, None] + np.arange(width), len(rows) - 1)
                is_padding = np.arange(width) >= counts[alike[batch], None]
                self._insert(rows[starts], np.where(is_padding, NO_COLUMN, columns[sources]), values[sources])
            fewest = most
            most *= 4

    def _insert(self, rows: Array, new_columns: Array, new_values: Array) -> None:
        """Sort each of these rows together with its new entries, and keep the k best."""
        k = self._k
        columns = np.hstack([self.columns.take(rows, 0), new_columns])
        values = np.hstack([self.values.take(rows, 0), new_values])
        _drop_repeats(columns)
        scores = np.where(columns == NO_COLUMN, self._order.lowest, self._order.scores(values))

        # `best` has the flat positions of the k + 1 best. The last of them shows a tie at the k-th place.
        best_first = slice(None, -k - 2, -1)
        row_offsets = np.arange(0, scores.size, scores.shape[1])[:, None]
        best = scores.argsort(1)[:, best_first] + row_offsets
        best_scores = scores.take(best)
        # That sort is quick, but breaks ties at will. So rows with a tie are sorted again, by column too.
        tied = np.flatnonzero((best_scores[:, 1:] == best_scores[:, :-1]).any(1))
        if len(tied):
            best[tied] = np.lexsort((-columns[tied], scores[tied]))[:, best_first] + row_offsets[tied]

        self.columns[rows] = columns.take(best[:, :k])
        self.values[rows] = values.take(best[:, :k])
        self._cutoffs[rows] = best_scores[:, k - 1]

    def entries_in(self, rows: slice, columns: range) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of a rectangle's entries that are among the best just now."""
        ranked = self.columns[rows]
        found = np.flatnonzero((ranked >= columns.start) & (ranked < columns.stop))
        return self.rows[rows].start + found // self._k, ranked.take(found), self.values[rows].take(found)

    def fill_with_nans(self, excluded: Diagonal | None) -> None:
        """Fill the places that are empty after all of a row was seen.

        Only NaNs were left out, so they take those places, from the lowest column up. `excluded` is given if
        a vector may not be its own neighbour.
        """
        # These first columns hold enough free ones.
        first_columns = np.arange(self._k + (excluded.most_own_columns if excluded else 0))
        for row in np.flatnonzero(self.columns[:, -1] == NO_COLUMN):
            is_free = ~np.isin(first_columns, self.columns[row])
            if excluded:
                is_free &= ~excluded.is_on(self.rows[row], first_columns)
            is_empty = self.columns[row] == NO_COLUMN
            self.columns[row, is_empty] = first_columns[is_free][: is_empty.sum()]
            self.values[row, is_empty] = np.nan


def _drop_repeats(columns: Array) -> None:
    """Where a row has a column twice, mark the second place as empty."""
    ascending = np.sort(columns)
    is_repeat = (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] != NO_COLUMN)
    if is_repeat.any():
        rows = np.flatnonzero(is_repeat.any(1))
        # A repeat is found at a rank in the sorted row. The stable order leads back to its later place.
        row, rank = np.nonzero(is_repeat[rows])
        places = columns[rows].argsort(stable=True)[row, rank + 1]
        columns[rows[row], places] = NO_COLUMN
