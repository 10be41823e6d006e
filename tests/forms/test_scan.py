"""Searches that scan in int8, bf16 or tf32 give the answer of full precision, by brute force in float64."""

import numpy as np
import pytest

import blockmm
from blockmm.errors import WrongTileError
from blockmm.kernels import scan
from blockmm.kernels.calibration import Calibration
from blockmm.runtime.tile_check import ScanCheck
from tests.support.helpers import integers, normal
from tests.support.searches import check_threshold, check_topk, exact

SCANS = "int8", "bf16", "tf32"
METRICS = "dot", "cosine", "correlation", "euclidean"
ROWS, DEPTH, TILE = 150, 24, (128, 24, 128)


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


@pytest.mark.parametrize("unit", SCANS)
@pytest.mark.parametrize("name", HOSTILE)
def test_a_scan_drops_no_pair_that_full_precision_keeps(device, force, unit, name):
    """The other options are drawn from a seed, and so is the metric on a GPU, whose stand-in is slow."""
    random = np.random.default_rng([SCANS.index(unit), list(HOSTILE).index(name), device == "cpu"])
    force(unit)
    for metric in METRICS if device == "cpu" else random.choice(METRICS, 1).tolist():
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


def scale_the_bound(monkeypatch, factor):
    error_factors = scan.error_factors
    monkeypatch.setattr(scan, "error_factors", lambda *given: error_factors(*given).mul_(factor**0.5))


@pytest.mark.parametrize("unit", SCANS)
@pytest.mark.parametrize("check", [check_topk, check_threshold])
def test_the_property_fails_if_the_bound_is_too_small(monkeypatch, force, unit, check):
    x = near_ties(np.random.default_rng(0)).astype(np.float32)
    force(unit)
    check(x, x, "cosine", tile=TILE)
    scale_the_bound(monkeypatch, 0.01)
    monkeypatch.setattr(ScanCheck, "compare", lambda *given: 0.0)
    with pytest.raises(AssertionError, match="a better pair was dropped"):
        check(x, x, "cosine", tile=TILE)


@pytest.mark.parametrize("absolute", [False, True])
def test_the_self_check_catches_a_scan_that_underrates_dropped_pairs(device, monkeypatch, force, absolute):
    x = np.random.default_rng(0).normal(size=(400, DEPTH)).astype(np.float32)
    force("bf16")
    scale_the_bound(monkeypatch, 0)
    with pytest.raises(WrongTileError):
        blockmm.threshold(x, x.T, minimum=1e3, absolute=absolute, devices=device, tile=TILE)


@pytest.mark.parametrize("unit", SCANS)
def test_few_pairs_are_rescored_despite_a_large_mean(force, unit):
    """Without centring, the bound would be several times the spread of these cosines."""
    x = normal((1100, 96)) + 5 * normal((1, 96), 1)
    force(unit)
    found = check_topk(x[:100], x, "cosine")
    assert found.stats.pairs_rescored < 100 * 40


@pytest.mark.parametrize(
    ("metric", "odd"),
    [("dot", np.nan), ("dot", -np.inf), ("dot", 1e-30), ("euclidean", np.inf), ("euclidean", 1e30)],
)
def test_values_that_a_scan_cannot_take_give_the_answer_of_no_scan(device, force, metric, odd):
    x = integers((ROWS, DEPTH)).astype(np.float32)
    x[140] = x[140] * odd if odd == 1e-30 else np.r_[odd, x[140, 1:]]
    options = {"k": 4, "metric": metric, "exclude_self": True, "devices": device, "tile": TILE}
    expected = blockmm.topk(x, x.T, **options)
    force("int8")
    found = blockmm.topk(x, x.T, **options)
    assert found.stats.pairs_rescored
    rows = np.arange(ROWS) != (140 if odd == 1e-30 else -1)  # whose sums are rounded
    assert np.array_equal(found.indices[rows], expected.indices[rows])
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-5)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_scan_finds_every_duplicate_and_no_zero_row(device, force, absolute):
    x = normal((ROWS, DEPTH))
    x[100:110], x[110:120], x[120:] = 3 * x[:10], -x[10:20], 0
    force("int8")
    found = blockmm.threshold(
        x, x.T, minimum=1, metric="cosine", upper=True, absolute=absolute, devices=device
    )
    count = 20 if absolute else 10
    assert np.array_equal((found.rows, found.columns), (np.arange(count), 100 + np.arange(count)))
    assert np.array_equal(found.values, [1] * 10 + [-1] * (count - 10))


@pytest.mark.parametrize(("unit", "metric", "dtype"), [("int8", "dot", "f8"), ("tf32", "euclidean", "f4")])
def test_crowded_strips_are_redone_and_the_scan_pauses(force, unit, metric, dtype):
    """Within either of two far clusters, a scan can tell no pair from another."""
    x = (normal((256, DEPTH)) + 3e3 * normal((2, DEPTH), 1)[np.arange(256) % 2]).astype(dtype)
    force(unit, may_redo=True)
    found = check_topk(x, x.copy(), metric, k=2, tile=(64, DEPTH, 64))
    # Of 16 strips, those at 0, 1, 3, 6 and 11 are scanned.
    assert (found.stats.tiles_computed, found.stats.strips_redone) == (16, 5)
    assert "Searched 5 blocks again" in repr(found.stats)


def test_values_have_the_same_bits_whichever_strips_were_scanned(device, monkeypatch, force):
    x = normal((ROWS, DEPTH))
    force("int8", may_redo=True)
    scanned = check_topk(x, x, "cosine", devices=device)
    # A huge bound makes every strip crowded.
    force("bf16", may_redo=True)
    scale_the_bound(monkeypatch, 1e4)
    redone = check_topk(x, x, "cosine", devices=device)
    assert redone.stats.strips_redone
    assert np.array_equal(redone.values, scanned.values)


def test_low_first_cutoffs_do_not_make_a_strip_crowded(device, force):
    x = normal((ROWS, DEPTH))
    force("int8", may_redo=True)
    assert not check_topk(x, x, "dot", devices=device).stats.strips_redone
    assert blockmm.threshold(x, x.T, minimum=0, devices=device).stats.strips_redone


@pytest.mark.parametrize("make", [np.float16, lambda x: blockmm.open_matrix(x).map(np.tanh)])
def test_halves_mapped_operands_and_few_queries_are_scanned(device, force, make):
    x = normal((600, DEPTH))
    values = x.astype(np.float16) if make is np.float16 else np.tanh(x)
    force("int8")
    for metric in ("dot", "cosine"):
        found = blockmm.topk(make(x[:3]), make(x).T, k=4, metric=metric, devices=device, verify=True)
        assert found.stats.pairs_rescored
        assert np.array_equal(found.indices, np.argsort(-exact(values[:3], values, metric)[0])[:, :4])


@pytest.mark.parametrize(
    ("narrow_rates", "rows", "options", "unit"),
    [
        ({}, 50_000, {}, None),
        ({"int8": 8e11, "bf16": 4e11}, 50_000, {}, "int8"),
        ({"int8": 8e11, "bf16": 4e11}, 50_000, {"metric": "euclidean"}, "int8"),
        ({"bf16": 6e11}, 50_000, {}, "bf16"),
        ({"int8": 2.2e11}, 50_000, {}, None),
        ({"int8": 8e11}, 3, {}, None),
        ({"int8": 8e11}, 50_000, {"precision": "tf32"}, None),
    ],
)
def test_the_plan_takes_the_cheapest_scan_that_gains(monkeypatch, narrow_rates, rows, options, unit):
    calibration = Calibration("torch", "torch", {"float32": 2e11, "float64": 1e11} | narrow_rates)
    monkeypatch.setattr("blockmm.runtime.hardware.discovery.calibrate", lambda cores: calibration)
    monkeypatch.setattr("blockmm.util.host.usable_cores", lambda: 2)  # Those are the rates of two cores.
    x = np.zeros((50_000, 384), np.float32)
    text = repr(blockmm.plan(x[:rows], x.T, k=10, **options))
    assert f"a scan in {unit}" in text if unit else "a scan" not in text


@pytest.mark.parametrize("unit", SCANS)
def test_a_value_that_rescoring_rounds_up_is_not_dropped(unit, force):
    """With no spread, the scan's own bound is far tighter than the rounding of a long sum."""
    force(unit)
    a = np.full((64, 8192), 0.1, np.float32)
    found = blockmm.topk(a, a.T.copy(), k=1, devices="cpu")
    np.testing.assert_allclose(found.values, 81.92, rtol=1e-4)
