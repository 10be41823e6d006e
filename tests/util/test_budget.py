"""Reservations of host memory add up, and end with their block."""

import pytest

from blockmm.util.budget import Budget


def test_reservations_nest_and_end_even_after_an_error():
    budget = Budget(100)
    with budget.reserve(30):
        with pytest.raises(KeyError), budget.reserve(50):  # noqa: PT012
            assert (budget.reserved_bytes, budget.free_bytes) == (80, 20)
            raise KeyError
        assert budget.free_bytes == 70
    assert budget.free_bytes == 100
