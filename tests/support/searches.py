"""Check searches by brute force in float64."""

import numpy as np
from scipy.spatial.distance import cdist

import blockmm

ROUNDING = 2e-6  # of full precision, as a share of the two vectors' norms


def exact(a, b, metric):
    """Return the values in float64, and how far rounding in float32 may move each."""
    a, b = a.astype(float), b.astype(float)
    if metric == "euclidean":
        return (distances := cdist(a, b)), ROUNDING * distances
    if metric == "correlation":
        a, b = (each - each.mean(1, keepdims=True) for each in (a, b))
    if metric != "dot":
        a, b = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-300) for each in (a, b))
    return a @ b.T, ROUNDING * np.outer(*(np.linalg.norm(each, axis=1) for each in (a, b)))


def scores_of(values, metric, absolute):
    return -values if metric == "euclidean" else np.abs(values) if absolute else values.copy()


def check_topk(a, b, metric, k=5, absolute=False, exclude_self=False, **options):
    found = blockmm.topk(a, b.T, k=k, metric=metric, absolute=absolute, exclude_self=exclude_self, **options)
    values, rounding = exact(a, b, metric)
    scores = scores_of(values, metric, absolute)
    if exclude_self:
        np.fill_diagonal(scores, -np.inf)
    kept = np.arange(len(a))[:, None], found.indices[...]
    assert (np.abs(found.values[...] - values[kept]) <= rounding[kept]).all()
    assert (np.diff(np.sort(kept[1])) > 0).all()
    worst_kept = (scores + rounding)[kept].min(1)
    scores[kept] = -np.inf
    assert ((scores - rounding).max(1) <= worst_kept).all(), "a better pair was dropped"
    return found


def check_threshold(a, b, metric, absolute=False, **options):
    values, rounding = exact(a, b, metric)
    scores = scores_of(values, metric, absolute)
    least = float(np.quantile(scores, 0.96))
    bound = {"maximum": -least} if metric == "euclidean" else {"minimum": least}
    found = blockmm.threshold(a, b.T, metric=metric, absolute=absolute, **bound, **options)
    kept = found.rows[...], found.columns[...]
    assert (np.abs(found.values[...] - values[kept]) <= rounding[kept]).all()
    assert ((scores + rounding)[kept] >= least).all()
    scores[kept] = -np.inf
    assert (scores - rounding <= least).all(), "a better pair was dropped"
    return found
