"""A value that leaves its type's range is an error or a notice, and one that stays within it is right."""

import math

import numpy as np
import pytest

import blockmm
from tests.support.helpers import normal

X = normal((40, 6), dtype=np.float64)
LARGE, SMALL = "too large for float", "too small for float"


def single(factor=1.0):
    return (X * factor).astype(np.float32)


def gram(x, **options):
    return blockmm.matmul(x, x.T, **options).array


def standardized(x, **options):
    return np.asarray(blockmm.open_matrix(x).standardize(**options))


def times(matrix, vector, **options):
    with blockmm.operator(matrix, **options) as operator:
        return operator @ vector


NOTICES = {
    "huge sums": (LARGE, lambda: gram(single(1e25))),
    "tiny sums": (SMALL, lambda: gram(single(1e-30))),
    "tiny float64 sums": (SMALL, lambda: gram(X * 1e-200)),
    "a tiny operand": (SMALL, lambda: blockmm.matmul(X * 1e-60, X.T * 1e30, dtype="f4")),
    "rounding to bf16": (LARGE, lambda: blockmm.matmul(X * 0 + 3.4e38, X.T * 1e-9, precision="bf16")),
    "a huge alpha": (LARGE, lambda: gram(single(), alpha=1e39)),
    "a tiny alpha": (SMALL, lambda: gram(single(), alpha=1e-50)),
    "a huge beta": (LARGE, lambda: gram(single(), addend=np.ones((40, 40), "f4"), beta=1e39)),
    "a tiny addend": (SMALL, lambda: gram(single(0), addend=np.full((40, 40), 1e-60), dtype="f4")),
    "a narrow out": (SMALL, lambda: gram(single(1e-6), out=np.empty((40, 40), "f2"))),
    "topk": (LARGE, lambda: blockmm.topk(single(1e25), single(1e25).T, k=2)),
    "threshold": (LARGE, lambda: blockmm.threshold(single(1e25), single(1e25).T, minimum=1e45)),
    "a huge distance": (LARGE, lambda: gram(X * 1e60, metric="euclidean", dtype="f4")),
    "a tiny distance": (SMALL, lambda: gram(X * 1e-60, metric="euclidean", dtype="f4")),
    "a huge norm": ("norms do not fit", lambda: gram(np.full((3, 9), 1.7e308), metric="cosine")),
    "a tiny norm": ("norms do not fit", lambda: gram(X * 1e-320, metric="cosine")),
    "a huge mean": ("do not fit float32", lambda: standardized(single(), mean=1e60, scale=False)),
    "a huge scale": ("do not fit float32", lambda: standardized(single(), scale=1e60)),
    "a tiny marker": ("entries of 0.0 are missing", lambda: standardized(single(), missing=1e-60)),
    "a huge pass": (LARGE, lambda: times(single(1e25), single(1e25)[0])),
    "a tiny pass": (SMALL, lambda: times(single(1e-30), single(1e-30)[0])),
    "a tiny vector": (SMALL, lambda: times(single(), X[0] * 1e-60, precision="bf16")),
}


@pytest.mark.parametrize("case", NOTICES)
def test_a_value_that_leaves_its_range_gets_a_notice(case, notices):
    words, call = NOTICES[case]
    call()
    assert words in notices()


@pytest.mark.parametrize("depth", [2, 100], ids=["seen in the panels", "seen in the sums"])
def test_one_entry_that_overflows_is_noticed(depth, device, notices):
    x = normal((60, depth))
    x[17] = 1e20
    assert np.isinf(gram(x, devices=device)).sum() == 1
    assert LARGE in notices()


def test_zeros_and_an_operands_own_nan_and_inf_get_no_notice_of_range(device, notices):
    x = single()
    x[:20] = 0
    x[30, 0], x[31, 1] = np.nan, np.inf
    gram(x, devices=device, alpha=0.5)
    blockmm.topk(x, x.T, k=2, devices=device)
    assert "some values" not in notices()


@pytest.mark.parametrize(("factor", "alpha"), [(1e-10, 1e39), (1e15, 1e-50)])
def test_a_factor_beyond_float32_gives_a_result_within_it(factor, alpha, notices):
    expected = X @ X.T * factor**2 * alpha
    np.testing.assert_allclose(gram(single(factor), alpha=alpha), expected, atol=1e-5 * expected.max())
    assert "some values" not in notices()


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_distances_whose_squares_leave_float64_are_right(scale, device, notices):
    x = X * scale
    expected = np.array([[math.dist(row, other) for other in x] for row in x])
    options = {"metric": "euclidean", "devices": device, "verify": True}
    np.testing.assert_allclose(gram(x, **options), expected, rtol=1e-14)
    nearest = blockmm.topk(x, x.T, k=3, exclude_self=True, **options)
    assert np.array_equal(nearest.indices, expected.argsort(1)[:, 1:4])
    within = blockmm.threshold(x, x.T, maximum=2 * scale, **options)
    assert np.array_equal([within.rows, within.columns], np.nonzero(expected <= 2 * scale))
    assert "some values" not in notices()
