"""A reproducible sum is accurate, and has the same bits in any order."""

import math

import numpy as np
import pytest

from blockmm.util.reproducible_sum import ReproducibleSum


def total_of(terms):
    total = ReproducibleSum(terms[0].shape, terms.dtype)
    for term in terms:
        total.add(0, term)
    return total.total()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", [0.01, 0.3, 0.95])
def test_any_order_gives_the_same_bits_and_nearly_the_exact_sum(dtype, spread):
    random = np.random.default_rng(0)
    shape = 30, 40, 5
    exponents = spread * np.finfo(dtype).maxexp * random.uniform(-1, 1, shape)
    terms = (random.standard_normal(shape) * 2**exponents * (random.random(shape) < 0.9)).astype(dtype)
    total = total_of(terms)
    for _ in range(3):
        assert total_of(random.permutation(terms)).tobytes() == total.tobytes()
    exact = np.apply_along_axis(math.fsum, 0, terms.astype(float))
    assert (np.abs(total - exact) <= 2 * np.finfo(dtype).eps * np.abs(terms).max(0)).all()


def test_special_values_add_up_as_in_numpy():
    inf, nan = np.inf, np.nan
    terms = np.array([[[1, inf, inf, nan, 0, 1e308]], [[-inf, 1e300, -inf, 1, 0, 1e308]]])
    for ordered in (terms, terms[::-1]):
        np.testing.assert_array_equal(total_of(ordered), [[-inf, inf, nan, nan, 0, inf]])


def test_terms_may_cover_only_some_rows():
    total = ReproducibleSum((3, 1), np.dtype("float32"))
    total.add(1, np.array([[1], [3]], "float32"))
    total.add(0, np.array([[5], [1]], "float32"))
    np.testing.assert_array_equal(total.total(), [[5], [2], [3]])
