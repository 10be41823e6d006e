"""On the device: all the values of a strip, for a metric whose entries are not yet values.

A *strip* is a rectangle of the product C, and its *entries* are the kernel's sums, such as minus half of a
squared distance. To *rescore* one is to compute its value directly from its row of A and its column of B.
"""

from collections.abc import Iterator

from torch import Tensor

from blockmm.forms.base import Strip, Sums
from blockmm.forms.filter import Capacity, Filter
from blockmm.forms.order import Order
from blockmm.kernels.tensors import footprint
from blockmm.metrics.base import DenseRescoring

_MAX_WHOLE_VECTOR = 1 << 18  # entries; a vector up to this long is never worked on in pieces


def rescored_values(strip: Strip, sums: Sums, rescoring: DenseRescoring) -> Tensor:
    """Estimate every value from its entry, and rescore those for which that has lost too many digits."""
    result = rescoring.estimates(strip.sums)
    for positions, values in _values_in_doubt(strip, sums, rescoring, result.shape[1]):
        result.view(-1).index_copy_(0, positions, values)
    return result


def mend_entries(strip: Strip, sums: Sums, rescoring: DenseRescoring) -> None:
    """Replace the entries that have lost too many digits by those that their rescored values stand for."""
    for positions, values in _values_in_doubt(strip, sums, rescoring, strip.sums.stride(0)):
        footprint(strip.sums).index_copy_(0, positions, values.square_().div_(rescoring.square_factor))


def _values_in_doubt(
    strip: Strip, sums: Sums, rescoring: DenseRescoring, pitch: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of rescored values, with their flat positions in a strip whose rows are `pitch` apart."""
    assert strip.vectors
    capacity = Capacity.of(*strip.box.shape)
    max_entries = max(capacity.examined, min(sums.depth, _MAX_WHOLE_VECTOR))
    # An entry that reaches its row's cutoff is in doubt. The filter finds those and rescores them.
    cutoffs = rescoring.doubt_cutoffs(strip.vectors, strip.sums.dtype, max_entries)

    top, left = (lines.start for lines in strip.box)
    # If only C's upper triangle is computed, the columns before the diagonal hold nothing of use.
    computed = strip.from_column(strip.coverage.first_column(top))
    for strip_filter in Filter.over(computed, Order(sums, rescoring=rescoring), capacity):
        for rows, columns, values, _ in strip_filter.launch(cutoffs).candidates():
            yield (rows - top) * pitch + columns - left, values
