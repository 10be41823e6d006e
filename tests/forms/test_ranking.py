"""The host's rankings, in both of their formats, against a plain sort."""

import numpy as np
import pytest

from blockmm.forms.base import Sums
from blockmm.forms.order import Order
from blockmm.forms.ranking import Ranking
from blockmm.metrics.naming import METRICS
from blockmm.util.geometry import ResultShape

ROWS = range(5, 45)
WIDTH = 60
K = 7


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("first_column", [0, 2**31 - 1 - WIDTH, 2**40])
@pytest.mark.parametrize(("metric", "absolute"), [("dot", False), ("dot", True), ("euclidean", False)])
def test_entries_in_any_order_and_repeated_are_ranked_bit_for_bit(dtype, first_column, metric, absolute):
    random = np.random.default_rng(0)
    magnitudes = np.array([0, 1e-45, 1, 1 + 2**-23, 3e38, np.inf], dtype)
    values = random.choice(np.concatenate([magnitudes, -magnitudes]), (len(ROWS), WIDTH))
    values[0] = -np.inf
    values[1] = random.choice([0.0, -0.0], WIDTH)
    shape = ResultShape((ROWS.stop, first_column + WIDTH), (True, True))
    order = Order(Sums(shape, values.dtype, values.dtype, metric=METRICS[metric]), absolute)

    ranking = Ranking(ROWS, K, order)
    for share in (0.02, 0.3, 0.1, 1):
        rows, columns = np.nonzero(random.random(values.shape) < share)
        ranking.merge(rows + ROWS.start, columns + first_column, values[rows, columns], max_entries=100)

    expected = np.argsort(-order.scores(values), stable=True)[:, :K]
    found_columns, found_values = ranking.final_entries(None)
    np.testing.assert_array_equal(found_columns, expected + first_column)
    assert found_values.tobytes() == np.take_along_axis(values, expected, 1).tobytes()


def test_an_entry_that_another_device_rounds_differently_is_kept_once():
    dtype = np.dtype("float32")
    ranking = Ranking(range(1), 3, Order(Sums(ResultShape((1, 9), (True, True)), dtype, dtype)))
    ranking.merge(np.zeros(3, int), np.array([4, 5, 6]), np.array([3, 2, 1], dtype), 100)
    ranking.merge(np.zeros(1, int), np.array([5]), np.array([3.5], dtype), 100)
    assert ranking.final_entries(None)[0].tolist() == [[4, 5, 6]]
