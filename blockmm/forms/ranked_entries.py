"""The two ways in which the host stores and sorts the entries of a ranking.

A *ranking* holds each row's best entries, and an entry is a column with its value. Entries are ordered by
their *scores*, of which a higher one is better, and then by their columns. Sorting them is most of the host's
work in a search, so the usual float32 values have a way of their own, which is several times as fast.
"""

from abc import ABC, abstractmethod

import numpy as np

from blockmm.forms.order import Order
from blockmm.util.dtypes import FLOAT32, INT64, Array

_MAGNITUDE_BITS = 0x7FFF_FFFF  # of a float32


class EntryFormat(ABC):
    """Packs each entry into one item of an array, and sorts rows of such items."""

    empty: Array  # the item in a place that has no entry, which ranks below all others
    no_column: int  # what `columns` gives for that item

    def __init__(self, order: Order) -> None:
        self._order = order

    @staticmethod
    def of(order: Order) -> "EntryFormat":
        """Return the quickest format that can hold a search's entries."""
        fits_a_key = order.sums.dtype == FLOAT32 and order.sums.shape.sides[1] <= _SortKeys.no_column
        return _SortKeys(order) if fits_a_key else _Records(order)

    @abstractmethod
    def pack(self, columns: Array, values: Array) -> Array:
        """Return an item for each entry. No value may be NaN."""

    @abstractmethod
    def columns(self, items: Array) -> Array: ...

    @abstractmethod
    def values(self, items: Array) -> Array: ...

    @abstractmethod
    def best(self, items: Array, k: int) -> Array:
        """Return the k best of each row's items, best first. A row has more, and may be reordered."""

    def scores(self, items: Array) -> Array:
        """Return the items' scores, of which an empty place has the lowest."""
        is_empty = self.columns(items) == self.no_column
        return np.where(is_empty, self._order.lowest, self._order.scores(self.values(items)))


class _Records(EntryFormat):
    """Keeps a column and a value of any type side by side."""

    no_column = np.iinfo(np.int64).max

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self.empty = np.array((self.no_column, 0), [("column", INT64), ("value", order.sums.dtype)])

    def pack(self, columns: Array, values: Array) -> Array:
        items = np.empty(len(columns), self.empty.dtype)
        items["column"] = columns
        items["value"] = values
        return items

    def columns(self, items: Array) -> Array:
        return items["column"]

    def values(self, items: Array) -> Array:
        return items["value"]

    def best(self, items: Array, k: int) -> Array:
        scores = self.scores(items)
        # This reads a row in ascending order from its end. One more than k shows a tie at the k-th place.
        best_first = slice(None, -k - 2, -1)
        # With these added, `best` has positions in the flattened arrays, as `take` needs.
        row_offsets = np.arange(0, scores.size, scores.shape[1])[:, None]
        best = scores.argsort(1)[:, best_first] + row_offsets
        best_scores = scores.take(best)
        # That sort is quick, but breaks ties at will. So rows with a tie are sorted again, by column too.
        tied = np.flatnonzero((best_scores[:, 1:] == best_scores[:, :-1]).any(1))
        if len(tied):
            by_column_too = np.lexsort((-self.columns(items)[tied], scores[tied]))
            best[tied] = by_column_too[:, best_first] + row_offsets[tied]
        return items.take(best[:, :k])


class _SortKeys(EntryFormat):
    """Packs a float32 entry into an int64 that is lower for a better entry, so one plain sort ranks a row.

    The upper 32 bits order the score, the next 31 are the column, and the last is the value's sign. A score
    has its value's magnitude in every order, so nothing is lost.
    """

    empty = np.array(np.iinfo(np.int64).max)
    no_column = (1 << 31) - 1

    def pack(self, columns: Array, values: Array) -> Array:
        # A float's magnitude is ordered as its bits are. Both zeros have none set, so they tie.
        bits = self._order.scores(values).view(np.int32)
        sign_mask = bits >> 31  # −1 for a negative score, and otherwise 0
        # Without a branch, this gives −magnitude for a positive score, and +magnitude for a negative one.
        keys = (sign_mask - ((bits & _MAGNITUDE_BITS) ^ sign_mask)).astype(np.int64)
        keys <<= 31
        keys |= columns
        keys <<= 1
        keys |= np.signbit(values)
        return keys

    def columns(self, items: Array) -> Array:
        # The cast keeps the lower 32 bits, and the shift drops the value's sign.
        columns = items.astype(np.uint32)
        columns >>= 1
        return columns.view(np.int32)

    def values(self, items: Array) -> Array:
        # The upper 32 bits give the value's magnitude, and the last bit moves up to be its sign.
        bits = np.abs((items >> 32).astype(np.int32)).view(np.uint32)
        bits |= items.astype(np.uint32) << 31
        return bits.view(np.float32)

    def best(self, items: Array, k: int) -> Array:
        items.sort()
        return items[:, :k]
