"""On the device: all the values of a strip, for a metric whose entries are not yet values."""

from torch import Tensor

from blockmm.forms.base import Strip, Sums
from blockmm.forms.filter import Capacity, Filter
from blockmm.forms.order import Order
from blockmm.metrics.base import DenseRescoring

_MAX_WHOLE_VECTOR = 1 << 18  # entries; a vector up to this long is never worked on in pieces


def rescored_values(strip: Strip, sums: Sums, rescoring: DenseRescoring) -> Tensor:
    """Estimate every value from its entry, and rescore those for which that has lost too many digits."""
    assert strip.vectors
    result = rescoring.estimates(strip.sums)
    capacity = Capacity.of(*strip.box.shape)
    max_entries = max(capacity.examined, min(sums.depth, _MAX_WHOLE_VECTOR))
    cutoffs = rescoring.doubt_cutoffs(strip.vectors, strip.sums.dtype, max_entries)

    top, left = (lines.start for lines in strip.box)
    computed = strip.from_column(strip.coverage.first_column(top))
    for strip_filter in Filter.over(computed, Order(sums, rescoring=rescoring), capacity):
        for rows, columns, values, _ in strip_filter.launch(cutoffs).candidates():
            result.view(-1).index_copy_(0, (rows - top) * result.shape[1] + columns - left, values)
    return result
