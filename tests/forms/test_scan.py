"""Searches that scan in int8, bf16 or tf32 give the answer of full precision, by brute force in float64."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import blockmm
from blockmm.errors import WrongTileError
from blockmm.kernels import scan
from blockmm.runtime.tile_check import ScanCheck
from blockmm.util.tuning import TUNING

SCANS = "int8", "bf16", "tf32"
METRICS = "dot", "cosine", "correlation", "euclidean"
ROWS, DEPTH, TILE = 150, 24, (128, 24, 128)
ROUNDING = 2e-6  # of full precision, as a share of the two vectors' norms


def gaussian(random):
    return random.normal(size=(ROWS, DEPTH))


def near_ties(random):
    """Each row's best are a dozen others whose scores differ by far less than a scan can see."""
    return gaussian(random)[random.integers(12, size=ROWS)] + 1e-2 * gaussian(random)


def tight_clusters(random):
    return 30 * gaussian(random)[random.integers(3, size=ROWS)] + gaussian(random)


def zero_rows(random):
    return gaussian(random) * (random.random((ROWS, 1)) > 0.2)


HOSTILE = {
    "near ties": near_ties,
    "duplicates": lambda random: gaussian(random)[random.integers(30, size=ROWS)],
    "tight clusters": tight_clusters,
    "a large mean": lambda random: gaussian(random) + 20 * random.normal(size=DEPTH),
    "one huge dimension": lambda random: gaussian(random) * np.r_[300, np.ones(DEPTH - 1)],
    "norms of many orders": lambda random: gaussian(random) * 10 ** random.uniform(-8, 8, (ROWS, 1)),
    "zero rows": zero_rows,
}


@pytest.fixture
def force(monkeypatch):
    """Forces a scan. Unless it `may_redo`, no strip is multiplied again, so that the bound decides all."""

    def apply(unit, may_redo=False):
        monkeypatch.setattr(TUNING, "forced_scan", unit)
        for name in ("entries_per_rescored_pair", "entries_per_rescored_pair_on_cpu"):
            monkeypatch.setattr(TUNING, name, 4 if may_redo else 0)

    return apply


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


@pytest.mark.parametrize("unit", SCANS)
@pytest.mark.parametrize("name", HOSTILE)
def test_a_scan_drops_no_pair_that_full_precision_keeps(device, force, unit, name):
    """Every metric meets every kind of data and scan, with the other options drawn from a seed."""
    random = np.random.default_rng([SCANS.index(unit), list(HOSTILE).index(name), device == "cpu"])
    force(unit)
    for metric in METRICS:
        x = HOSTILE[name](random).astype(random.choice(["float32", "float64"], p=[0.8, 0.2]))
        x = np.asarray(x, order=random.choice(["C", "F"]))
        queries = x if random.random() < 0.5 else x[:70].copy()
        options = {
            "absolute": metric != "euclidean" and random.random() < 0.3,
            "devices": device,
            "tile": TILE,
        }
        if random.random() < 0.6:
            found = check_topk(queries, x, metric, exclude_self=queries is x, **options)
        else:
            found = check_threshold(queries, x, metric, **options)
        assert f"a scan in {unit}" in repr(found.plan)
        assert found.stats.pairs_rescored
        assert not found.stats.strips_redone


def shrink_the_bound(monkeypatch, factor):
    error_factors = scan.error_factors
    monkeypatch.setattr(scan, "error_factors", lambda *given: error_factors(*given).mul_(factor**0.5))


@pytest.mark.parametrize("unit", SCANS)
@pytest.mark.parametrize("check", [check_topk, check_threshold])
def test_the_property_fails_if_the_bound_is_too_small(monkeypatch, force, unit, check):
    x = near_ties(np.random.default_rng(0)).astype(np.float32)
    force(unit)
    check(x, x, "cosine", tile=TILE)
    shrink_the_bound(monkeypatch, 0.01)
    monkeypatch.setattr(ScanCheck, "compare", lambda *given: 0.0)
    with pytest.raises(AssertionError, match="a better pair was dropped"):
        check(x, x, "cosine", tile=TILE)


@pytest.mark.parametrize("absolute", [False, True])
def test_the_self_check_catches_a_scan_that_underrates_dropped_pairs(device, monkeypatch, force, absolute):
    x = np.random.default_rng(0).normal(size=(400, DEPTH)).astype(np.float32)
    force("bf16")
    shrink_the_bound(monkeypatch, 0)
    with pytest.raises(WrongTileError):
        blockmm.threshold(x, x.T, minimum=1e3, absolute=absolute, devices=device, tile=TILE)
