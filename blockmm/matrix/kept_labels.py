"""Make a result's labels independent of its inputs, within the host budget.

The inputs may be rewritten or removed while the result is still in use, so labels from files are copied.
"""

from contextlib import AbstractContextManager

from blockmm.errors import BudgetError
from blockmm.matrix.labels import Sides
from blockmm.util.budget import Budget
from blockmm.util.units import format_bytes

# The free memory is divided by these to give the labels' share. A stored result's share is small, since its
# labels can be read back from the store.
_DIVISOR_IF_STORED = 16
_DIVISOR_IN_MEMORY = 2


def pack_labels(sides: Sides, free_bytes: int, divisor: int = _DIVISOR_IF_STORED) -> bool:
    """Keep compressed copies of both sides' labels in `free_bytes / divisor`, and tell whether they fit."""
    rows, columns = sides
    allowed = free_bytes // divisor
    return rows.pack(allowed) and columns.pack(allowed - rows.packed_bytes)


def reserve_labels(sides: Sides, budget: Budget, is_stored: bool) -> AbstractContextManager[None]:
    """Return a context for a run, in which the memory of the labels' compressed copies is reserved.

    A result in memory has nowhere else to keep its labels, so they are copied now, and must fit. Those of a
    stored result can wait until the run's buffers are free.
    """
    distinct = [labels for labels in dict.fromkeys(sides) if labels.has_values]
    if not is_stored and not pack_labels(sides, budget.free_bytes, _DIVISOR_IN_MEMORY):
        needed = sum(len(piece) for labels in distinct for piece in labels.packed_pieces())
        enough = format_bytes(budget.reserved_bytes + _DIVISOR_IN_MEMORY * needed, at_least=True)
        raise BudgetError(
            f"host_memory is {format_bytes(budget.total_bytes)}, which is too small for the labels of a "
            f"result in memory: give {enough} or more, or an out path"
        )
    return budget.reserve(sum(labels.packed_bytes for labels in distinct))
