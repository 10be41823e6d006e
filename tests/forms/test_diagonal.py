"""`exclude_self`, `upper` and symmetry follow the positions in the matrix from which subsets come."""

import numpy as np
import pytest

import blockmm
from tests.support.helpers import integers, normal, product, saved

X = integers((90, 12))
CHANCE = np.random.default_rng(0)
MASK = CHANCE.random(90) < 0.6
RESAMPLED = CHANCE.integers(90, size=70)
PAIRS = {
    "a mask against all": (MASK, np.s_[:]),
    "all against a mask": (np.s_[:], MASK),
    "a mask made twice": (MASK, MASK.copy()),
    "repeats out of order": (RESAMPLED, RESAMPLED.copy()),
    "two steps": (np.s_[::2], np.s_[::-2]),
    "a block against a window": (np.s_[30:50], np.s_[30:80]),
    "a block within a window": (np.s_[30:50], np.s_[10:80]),
}
OPTIONS = {"tile": (32, 12, 32), "verify": True}


def operands(pair, x=X):
    """Return A and B, and how far each pair's column lies after its row in the whole matrix."""
    path = saved("x", x)
    rows, columns = PAIRS[pair]
    positions = np.arange(len(x))
    distances = positions[columns] - positions[rows, None]
    return blockmm.open_matrix(path)[rows], blockmm.open_matrix(path)[columns].T, distances


@pytest.mark.parametrize("pair", PAIRS)
def test_exclude_self(pair, device, notices):
    a, b, distances = operands(pair)
    found = blockmm.topk(a, b, k=3, exclude_self=True, devices=device, **OPTIONS)
    scores = np.where(distances == 0, -np.inf, product(np.asarray(a), np.asarray(b)))
    assert np.array_equal(found.indices, np.argsort(-scores, kind="stable")[:, :3])
    assert "exclude_self" not in notices()


@pytest.mark.parametrize("pair", PAIRS)
def test_upper(pair, device):
    a, b, distances = operands(pair)
    found = blockmm.threshold(a, b, minimum=20, upper=True, devices=device, **OPTIONS)
    scores = product(np.asarray(a), np.asarray(b))
    rows, columns = np.nonzero((scores >= 20) & (distances > 0))
    assert np.array_equal([found.rows, found.columns, found.values], [rows, columns, scores[rows, columns]])


@pytest.mark.parametrize("pair", ["a mask against all", "repeats out of order"])
def test_positions_are_followed_through_transforms_and_rescoring(pair, device):
    a, b, distances = operands(pair, normal(X.shape))
    a, b = (each.map(np.tanh) for each in (a.standardize(1), b.standardize(0)))
    lengths = np.linalg.norm(np.asarray(a, float)[:, None] - np.asarray(b, float).T, axis=2)
    options = OPTIONS | {"metric": "euclidean", "devices": device}
    nearest = blockmm.topk(a, b, k=2, exclude_self=True, **options)
    assert np.allclose(nearest.values, np.sort(np.where(distances == 0, np.inf, lengths))[:, :2], atol=1e-5)
    near = blockmm.threshold(a, b, maximum=2.5, upper=True, **options)
    assert np.array_equal([near.rows, near.columns], np.nonzero((lengths <= 2.5) & (distances > 0)))


@pytest.mark.parametrize("pair", ["a mask made twice", "repeats out of order"])
def test_equal_subsets_are_multiplied_on_one_triangle(pair):
    a, b, _ = operands(pair)
    for form in ({}, {"k": 3, "exclude_self": True}, {"minimum": 20, "upper": True}):
        assert "one triangle" in str(blockmm.plan(a, b, tile=(32, 12, 32), **form))


def test_nans_never_stand_in_for_a_vectors_own_repeats():
    x = blockmm.open_matrix(np.full((3, 2), np.nan))
    found = blockmm.topk(x[[1, 0]], x[[1, 1, 0, 2]].T, k=2, exclude_self=True)
    assert found.indices.tolist() == [[2, 3], [0, 1]]
    with pytest.raises(ValueError, match="each row has 2 entries"):
        blockmm.topk(x[[1, 0]], x[[1, 1, 0, 2]].T, k=3, exclude_self=True)


def test_a_square_product_of_two_slices_keeps_its_own_diagonal(notices):
    x = blockmm.open_matrix(X)
    found = blockmm.threshold(x[:20], x[10:30].T, minimum=-np.inf, upper=True)
    assert np.array_equal([found.rows, found.columns], np.triu_indices(20, 1))
    assert "this square product's own diagonal" in notices()
