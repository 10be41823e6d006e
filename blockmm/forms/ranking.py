"""Keep, on the host, the k best entries that each row has seen so far."""

import numpy as np

from blockmm.forms.diagonal import Diagonal
from blockmm.forms.order import Order
from blockmm.forms.ranked_entries import EntryFormat
from blockmm.kernels.tensors import bands
from blockmm.util.dtypes import INT64, Array, is_exact

MERGING_BYTES = 80  # for each entry that is sorted at once
_CACHED_ENTRIES = 1 << 17  # So many stay in a core's cache while they are sorted.


class Ranking:
    """The k best entries of some rows of C.

    Each row is sorted best first, with ties in the order of their columns, so that the result does not depend
    on the order in which entries arrive. An entry that arrives twice, as after a lost lane, is kept once.
    """

    def __init__(self, rows: range, k: int, order: Order) -> None:
        self.rows = rows
        self._k = k
        self._order = order
        self._format = EntryFormat.of(order)
        self._items = np.full((len(rows), k), self._format.empty)
        self._cutoffs = np.full(len(rows), order.lowest, order.sums.dtype)  # each row's k-th best score

    def cutoffs(self, rows: slice, first_column: int) -> Array:
        """Return the score that an entry of these rows needs, if it lies in this column or a later one."""
        cutoffs = self._cutoffs[rows]
        # Ties go to the lower column, so an entry to the right of the k-th best must beat it.
        loses_ties = self._format.columns(self._items[rows, -1]) < first_column
        with np.errstate(all="ignore"):
            just_above = cutoffs + 1 if is_exact(cutoffs.dtype) else np.nextafter(cutoffs, np.inf)
        return np.where(loses_ties, just_above, cutoffs)

    def merge(self, rows: Array, columns: Array, values: Array, max_entries: int) -> None:
        """Add distinct entries, whose `rows` are ascending positions in C, about `max_entries` at a time."""
        rows = rows - self.rows.start
        is_good_enough = self._order.scores(values) >= self._cutoffs.take(rows)
        if not is_good_enough.all():
            kept = np.flatnonzero(is_good_enough)
            rows, columns, values = rows.take(kept), columns.take(kept), values.take(kept)
        if not len(rows):
            return
        items = self._format.pack(columns, values)
        row_starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1]]))
        counts = np.diff(row_starts, append=len(rows))
        max_entries = min(max_entries, _CACHED_ENTRIES)

        # Rows with about as many new entries are padded to one width, so that one call sorts them all.
        # Each round takes the rows with over `fewest` and up to `most` of them. The bounds are heuristics.
        fewest = 0
        most = max(6, self._k // 2)
        while fewest < counts.max():
            alike = np.flatnonzero((counts > fewest) & (counts <= most))
            width = int(counts[alike].max(initial=0))
            for batch in bands(len(alike), max(1, max_entries // (self._k + width))):
                starts = row_starts[alike[batch]]
                self._insert(rows[starts], items, starts, counts[alike[batch]])
            fewest = most
            most *= 4

    def _insert(self, rows: Array, items: Array, starts: Array, counts: Array) -> None:
        """Sort each row together with its `counts` new `items` from `starts` on, and keep the k best."""
        k = self._k
        table = np.full((len(rows), k + counts.max()), self._format.empty)
        ranked = self._items.take(rows, 0)
        table[:, :k] = ranked
        # Each new item has a number among those of all these rows, from which its two positions follow.
        first_numbers = counts.cumsum() - counts
        numbers = np.arange(first_numbers[-1] + counts[-1])
        sources = (starts - first_numbers).repeat(counts) + numbers
        places = (np.arange(k, table.size, table.shape[1]) - first_numbers).repeat(counts) + numbers
        new_items = items.take(sources)
        table.put(places, new_items)

        # New entries mostly come from columns that their rows have not met, and then none can be a repeat.
        old_columns, new_columns = self._format.columns(ranked), self._format.columns(new_items)
        if ((old_columns >= new_columns.min()) & (old_columns <= new_columns.max())).any():
            self._drop_repeats(table)
        best = self._format.best(table, k)
        self._items[rows] = best
        self._cutoffs[rows] = self._format.scores(best[:, -1])

    def _drop_repeats(self, table: Array) -> None:
        """Where a row of items has a column twice, empty the second place."""
        columns = self._format.columns(table)
        ascending = np.sort(columns).ravel()
        # Comparing across the ends of rows too is much quicker than comparing row by row.
        is_repeat = (ascending[1:] == ascending[:-1]) & (ascending[1:] != self._format.no_column)
        is_repeat[table.shape[1] - 1 :: table.shape[1]] = False
        if is_repeat.any():
            # A repeat is found at a rank in the sorted row. The stable order leads back to its later place.
            rows, ranks = np.divmod(np.flatnonzero(is_repeat) + 1, table.shape[1])
            distinct_rows, row_numbers = np.unique(rows, return_inverse=True)
            places = columns[distinct_rows].argsort(stable=True)[row_numbers, ranks]
            table[rows, places] = self._format.empty

    def entries_in(self, rows: slice, columns: range) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of a rectangle's entries that are among the best just now."""
        items = self._items[rows]
        ranked = self._format.columns(items)
        found = np.flatnonzero((ranked >= columns.start) & (ranked < columns.stop))
        values = self._format.values(items.take(found))
        return self.rows[rows].start + found // self._k, ranked.take(found), values

    def final_entries(self, excluded: Diagonal | None) -> tuple[Array, Array]:
        """Return each row's columns and values, after all of it was seen.

        Only NaNs were left out, so they take any empty places, from the lowest column up. `excluded` is given
        if a vector may not be its own neighbour.
        """
        values = np.ascontiguousarray(self._format.values(self._items))
        columns = np.ascontiguousarray(self._format.columns(self._items), INT64)
        # These first columns hold enough free ones.
        first_columns = np.arange(self._k + (excluded.most_own_columns if excluded else 0))
        for row in np.flatnonzero(columns[:, -1] == self._format.no_column):
            is_free = ~np.isin(first_columns, columns[row])
            if excluded:
                is_free &= ~excluded.is_on(self.rows[row], first_columns)
            is_empty = columns[row] == self._format.no_column
            columns[row, is_empty] = first_columns[is_free][: is_empty.sum()]
            values[row, is_empty] = np.nan
        return columns, values
