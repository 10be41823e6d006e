"""Distances, running cutoffs and symmetric top-k, against brute force in float64."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import blockmm
from blockmm.errors import RangeError
from blockmm.forms.filter import Filter
from blockmm.forms.topk import TopKWriter
from blockmm.kernels.calibration import Calibration
from blockmm.metrics import euclidean
from blockmm.metrics.euclidean_kernel import DistanceKernel
from tests.support.helpers import integers, interrupt, normal, product, saved

ROWS, DEPTH, TILE = 200, 24, (128, 24, 128)


def clusters():
    centres = np.repeat([[0.0], [1e4], [-3e3], [7.0]], ROWS // 4, 0)
    return np.random.default_rng(0).permutation(centres + normal((ROWS, DEPTH)) / 100).astype(np.float32)


HARD = {
    "offset": normal((ROWS, DEPTH)) + np.float32(1e4),
    "clusters": clusters(),
    "duplicates": np.tile(normal((ROWS // 8, DEPTH)), (8, 1)),
    "sorted": (np.linspace(50, 1, ROWS)[:, None] ** 2 + normal((ROWS, DEPTH))).astype(np.float32),
    "uint8": np.random.default_rng(0).integers(0, 256, (ROWS, DEPTH)).astype(np.uint8),
    "float16": normal((ROWS, DEPTH), dtype=np.float16),
}
EXTREME = {
    "huge": normal((ROWS, DEPTH)) * np.float32(1e25),
    "tiny": normal((ROWS, DEPTH)) * np.float32(1e-25),
    "one outlier": np.vstack([normal((ROWS - 1, DEPTH)), np.full((1, DEPTH), 1e30, np.float32)]),
    "float64": normal((ROWS, DEPTH), dtype=float) + 1e12,
    "bfloat16": normal((ROWS, DEPTH), dtype=ml_dtypes.bfloat16),
    "bool": normal((ROWS, DEPTH)) > 0,
    "uint16": integers((ROWS, DEPTH), dtype=np.int64).astype(np.uint16),
    "int64": integers((ROWS, DEPTH), dtype=np.int64) + 2**52,
    "Fortran": np.asfortranarray(normal((ROWS, DEPTH))),
}


def distances(a, b):
    return cdist(a.astype(float), b.astype(float))


def assert_nearest(found, expected, k, own=None):
    """`own` is row 0's own column, if that is excluded."""
    if own is not None:
        expected = np.where(np.eye(*expected.shape, own, dtype=bool), np.inf, expected)
    indices, values, best = found.indices[...], found.values[...], np.sort(expected)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(expected, indices, 1), best, rtol=3e-7)
    np.testing.assert_allclose(values, best, rtol=3e-7)
    steps, moves = np.diff(values), np.diff(indices)
    assert ((steps > 0) | ((steps == 0) & (moves > 0))).all()


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("lanes", [1, 3])
def test_nearest_neighbours_of_hard_data(device, lanes, name):
    x, devices = HARD[name], [device] * lanes
    found = blockmm.topk(x, x.T, k=5, metric="euclidean", exclude_self=True, devices=devices, tile=TILE)
    assert found.plan.problem.coverage.is_triangular
    assert_nearest(found, expected := distances(x, x), 5, own=0)
    if name in ("uint8", "duplicates"):
        assert np.array_equal(found.indices, np.argsort(expected + 1e9 * np.eye(ROWS), stable=True)[:, :5])


@pytest.mark.parametrize("name", HARD | EXTREME)
def test_every_form_of_distances(device, name):
    x, options = (HARD | EXTREME)[name], {"metric": "euclidean", "devices": device, "verify": True}
    expected = distances(x[:70], x)
    assert_nearest(blockmm.topk(x[:70], x.T, k=3, **options), expected, 3)
    whole = blockmm.matmul(x[:70], x.T, **options)
    np.testing.assert_allclose(whole, expected, rtol=2e-5 if whole.dtype == np.float32 else 1e-13)
    # Half way between two distances that rounding cannot confuse.
    levels = np.unique(expected)[:600]
    gap = np.argmax(np.diff(levels)[len(levels) // 2 :] / levels[len(levels) // 2 + 1 :]) + len(levels) // 2
    near = blockmm.threshold(x[:70], x.T, maximum=(maximum := levels[gap : gap + 2].mean()), **options)
    assert np.array_equal((near.rows, near.columns), np.nonzero(expected <= maximum))
    np.testing.assert_allclose(near.values, expected[expected <= maximum], rtol=3e-7)


def test_the_product_alone_would_not_do(monkeypatch):
    x = HARD["clusters"]
    monkeypatch.setattr(
        euclidean, "DistanceKernel", lambda gemm, stored, is_optimistic: DistanceKernel(gemm, stored)
    )
    with pytest.raises(AssertionError):
        assert_nearest(blockmm.topk(x, x.T, k=5, metric="euclidean"), distances(x, x), 5)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_finds_the_same_neighbours(device, precision):
    x = normal((ROWS, DEPTH))
    found = blockmm.topk(x, x.T, k=5, metric="euclidean", precision=precision, devices=device, tile=TILE)
    assert_nearest(found, distances(x, x), 5)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_gives_distances_to_its_own_digits(precision):
    random = np.random.default_rng(1)
    x = (random.standard_normal((257, 17)) / 100 + random.integers(-2, 3, (257, 1)) * 1e3).astype("f4")
    found = blockmm.matmul(x, x.T, metric="euclidean", precision=precision, tile=(64, 17, 64), verify=True)
    np.testing.assert_allclose(found, distances(x, x), rtol=2e-3 if precision == "tf32" else 1.5e-2)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ("f4", {"dtype": "f8"}),
        ("f2", {"precision": "fp64-emulated"}),
        ("f8", {"precision": "fp64-emulated", "dtype": "f4"}),
    ],
    ids=str,
)
def test_distances_have_the_digits_of_their_type(device, stored, options):
    x = (np.repeat(normal((4, DEPTH), 1) * 30, 25, 0) + normal((100, DEPTH))).astype(stored)
    options = options | {"metric": "euclidean", "devices": device, "verify": True}
    found, expected = blockmm.topk(x[:50], x.T, k=5, **options), distances(x[:50], x)
    assert_nearest(found, expected, 5)
    if found.values.dtype == float:
        np.testing.assert_allclose(found.values, np.sort(expected)[:, :5], rtol=1e-14)
        np.testing.assert_allclose(blockmm.matmul(x[:50], x.T, **options), expected, rtol=1e-13)


def test_a_maximum_keeps_integers_exactly_that_far_apart():
    x, options = np.tri(600, k=-1, dtype=np.uint8), {"metric": "euclidean"}
    assert np.array_equal(blockmm.topk(x[:1], x.T, k=600, **options).values[0], np.sqrt(range(600)))
    assert len(blockmm.threshold(x[:1], x.T, maximum=np.sqrt(149), **options)) == 150


def test_distances_of_long_vectors_in_little_memory():
    x = normal((40, 20_000))
    found = blockmm.topk(
        saved("x", x), "x.npy", k=2, metric="euclidean", transpose_b=True, host_memory="16MB"
    )
    assert_nearest(found, distances(x, x), 2)


def test_duplicates_are_at_distance_zero(devices):
    x = HARD["duplicates"] + np.float32(30)
    pairs = blockmm.threshold(x, x.T, maximum=0, upper=True, metric="euclidean", devices=devices, tile=TILE)
    assert np.array_equal((pairs.rows, pairs.columns), np.nonzero(np.triu(distances(x, x) == 0, 1)))
    whole = np.asarray(blockmm.matmul(x, x.T, metric="euclidean", devices=devices, tile=TILE))
    assert np.array_equal(whole == 0, distances(x, x) == 0)
    assert np.array_equal(whole, whole.T)


def test_a_stored_distance_matrix_is_verified():
    x = normal((90, 30)) + np.float32(1e3)
    blockmm.matmul(saved("x", x), x.T, "d.zarr", metric="euclidean")
    assert blockmm.verify("x.npy", x.T, "d.zarr").is_conclusive
    for damage in (1.01, -1 / 1.01):
        zarr.open_array("d.zarr")[40, 7] *= damage
        with pytest.raises(blockmm.VerificationError, match="rows 40 and columns 7"):
            blockmm.verify("x.npy", x.T, "d.zarr")


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        (blockmm.matmul, {"strassen": 1}, "strassen cannot"),
        (blockmm.matmul, {"precision": "fp16"}, "fp16"),
        (blockmm.matmul, {"alpha": 2}, "alpha cannot"),
        (blockmm.matmul, {"dtype": "int64"}, "dtype int64 cannot"),
        (blockmm.topk, {"k": 1, "absolute": True}, "no sign"),
        (blockmm.threshold, {"minimum": 1}, "takes a maximum"),
        (blockmm.threshold, {}, "needs a maximum"),
        (blockmm.threshold, {"maximum": 1, "metric": "dot"}, "the others a minimum"),
    ],
)
def test_what_distances_cannot_do_is_refused(call, options, cause):
    with pytest.raises(ValueError, match=cause):
        call(np.eye(3), np.eye(3), **{"metric": "euclidean"} | options)


def test_integers_that_float64_cannot_hold_are_refused():
    with pytest.raises(OverflowError, match="subtract an offset"):
        blockmm.topk(np.full((3, 2), 2**60), np.full((2, 3), 2**60), k=1, metric="euclidean")


@settings(max_examples=25)
@given(
    rows=st.integers(2, 330),
    k=st.sampled_from([1, 2, 7, 70]),
    side=st.sampled_from([48, 130, 330]),
    depth=st.sampled_from([1, 3]),
    spread=st.sampled_from([0, 1, 50]),
    switches=st.tuples(*[st.booleans()] * 4),
    dtype=st.sampled_from(["f4", "i2"]),
    odd=st.sampled_from([0, np.nan, -np.nan, np.inf]),
)
def test_any_topk(device, rows, k, side, depth, spread, switches, dtype, odd):
    (is_gram, is_sorted, absolute, exclude_self), random = switches, np.random.default_rng(rows)
    x, k = random.integers(-spread, spread + 1, (rows, 3)).astype(dtype), min(k, rows - 1)
    x = np.sort(x, 0) if is_sorted else x
    if dtype == "f4":
        x[random.random(rows) < (0.9 if k == 70 else 0.05), 0] = odd
    options = {"k": k, "absolute": absolute, "exclude_self": exclude_self, "tile": (side, depth, side)}
    found = blockmm.topk(x, x.T if is_gram else x.T.copy(), devices=device, **options)
    with np.errstate(invalid="ignore"):
        scores = (x[:, None].astype(float) * x).sum(2)
    order = np.argsort(-np.abs(scores) if absolute else -scores, stable=True)
    order = order[order != np.arange(rows)[:, None]].reshape(rows, -1) if exclude_self else order
    assert np.array_equal(found.indices, order[:, :k])
    assert np.array_equal(found.values, np.take_along_axis(scores, order[:, :k], 1), equal_nan=True)


@pytest.mark.parametrize("make", [normal, np.zeros, lambda shape: np.sort(normal(shape) ** 2, 0)])
def test_little_leaves_the_device_in_any_order(device, monkeypatch, make):
    x, counts, put = make((2048, 8)), [], TopKWriter.put
    monkeypatch.setattr(
        TopKWriter, "put", lambda self, box, parts: counts.append(len(parts[0])) or put(self, box, parts)
    )
    blockmm.topk(x, x.T, k=2, devices=device, tile=(512, 8, 512))
    assert 2 * len(x) <= sum(counts) <= 8 * 2 * len(x)


def test_a_self_search_does_little_more_than_half_the_arithmetic(virtual):
    cuda, x, entries = virtual(1), integers((1280, 4)), []
    blockmm.matmul(x[:4], x[:4])
    cuda.after_product = lambda card, out: entries.append(out.numel())
    blockmm.topk(x, x.T, k=1, tile=(128, 4, 128))
    assert sum(entries) == 55 * 128**2


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@pytest.mark.parametrize("second", [{"tile": (32, 24, 32)}, {"tile": (70, 24, 70), "devices": "cpu,cpu,cpu"}])
def test_a_self_search_keeps_every_finished_tile(metric, second):
    x = integers((ROWS, DEPTH))
    options = {"k": 4, "metric": metric, "transpose_b": True, "exclude_self": True}
    interrupt(lambda: blockmm.topk(saved("x", x), "x.npy", "top.zarr", tile=(32, 24, 32), **options), after=9)
    found = blockmm.topk("x.npy", "x.npy", "top.zarr", **options, **second)
    assert found.stats.tiles_resumed == 9
    assert found.stats.tiles_computed == 28 - 9 or "devices" in second
    keys = distances(x, x) if metric == "euclidean" else -product(x, x.T)
    assert np.array_equal(found.indices[...], np.argsort(keys + 1e9 * np.eye(ROWS), stable=True)[:, :4])


def test_a_self_search_that_stops_while_it_selects_saves_unspoilt_sums():
    x, options = integers((24, 200_000)), {"k": 3, "devices": "cpu,cpu,cpu", "host_memory": "2MB"}
    matrix = blockmm.open_matrix(saved("x", x))
    interrupt(lambda: blockmm.topk(matrix, matrix.T, "top.zarr", **options), after=0)
    found = blockmm.topk(matrix, matrix.T, "top.zarr", **options)
    assert found.stats.tiles_resumed
    assert np.array_equal(found.indices[...], np.argsort(-product(x, x.T), stable=True)[:, :3])


def test_a_lost_log_costs_only_its_tile():
    x, options = (
        normal((ROWS, DEPTH)),
        {"k": 4, "metric": "euclidean", "transpose_b": True, "tile": (32, 8, 32)},
    )
    interrupt(lambda: blockmm.topk(saved("x", x), "x.npy", "top.zarr", **options), after=9)
    journal = Path("top.zarr.partial/journal").read_text()
    next(log for log in Path("top.zarr.partial/aside").iterdir() if log.name in journal).unlink()
    found = blockmm.topk("x.npy", "x.npy", "top.zarr", **options)
    assert found.stats.tiles_resumed == 8
    assert_nearest(found, distances(x, x), 4)


@pytest.fixture
def _known_processor(monkeypatch):
    found = Calibration("torch", "torch", {"float32": 2e11, "float64": 1e11})
    monkeypatch.setattr("blockmm.runtime.hardware.discovery.calibrate", lambda cores: found)


@pytest.mark.usefixtures("_known_processor")
def test_the_whole_product_is_taken_where_the_rankings_do_not_fit():
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (100_000, 4096))
    x = blockmm.open_matrix("x.npy")
    assert blockmm.plan(x, x.T, k=100, host_memory="1GB").problem.coverage.is_triangular
    assert not blockmm.plan(x, x.T, k=100, host_memory="100MB").problem.coverage.is_triangular


@pytest.mark.usefixtures("_known_processor")
def test_the_whole_product_is_taken_where_the_rankings_cost_more_than_they_save():
    x = blockmm.open_matrix(np.zeros((10_000, 768), np.float32))
    assert [blockmm.plan(x, x.T, k=k).problem.coverage.is_triangular for k in (10, 2000)] == [True, False]


@pytest.mark.parametrize("machine", ["10xRTX3080", "H100"])
@pytest.mark.parametrize("options", [{"k": 10}, {"minimum": 0.9}])
def test_strips_on_a_card_are_sized_by_its_memory(machine, options):
    shape = blockmm.plan("1000000x768", "768x1000000", machine=machine, **options).tiling.shape
    assert shape.is_fused
    assert shape.strip_rows * shape.columns > 5e8


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"precision": "fp16"}, {"dtype": "f8"}], ids=str
)
def test_a_minimum_of_one_finds_duplicates_and_no_others(device, metric, options):
    x = normal((50, 384))
    x = np.vstack([x, x, x + normal(x.shape, 1) / 100, -2 * x])
    pairs = blockmm.threshold(x, x.T, minimum=1, upper=True, metric=metric, devices=device, **options)
    assert (pairs.rows.tolist(), pairs.columns.tolist()) == ([*range(50)], [*range(50, 100)])
    either = blockmm.threshold(
        x[:50], x.T, minimum=1, absolute=True, metric=metric, devices=device, **options
    )
    assert either.values.tolist() == [1, 1, -1] * 50


def test_duplicates_whose_vectors_do_not_fit_are_sought_with_a_notice(notices):
    x = blockmm.open_matrix(saved("x", np.tile(normal((4, 100_000)), (2, 1))))
    options = {"minimum": 0.99999, "metric": "cosine", "upper": True, "host_memory": "8MB"}
    assert blockmm.threshold(x, x.T, **options).columns.tolist() == [4, 5, 6, 7]
    assert "rounding may hide duplicates" in notices()


@pytest.mark.parametrize("columns", [500, 1024])
def test_similarities_that_round_above_one_tie_with_it(device, columns):
    x = (normal((64,)) * np.linspace(1, 9, columns)[:, None]).astype(np.float32)
    options = {"metric": "cosine", "devices": device}
    few, every = (blockmm.topk(x[:1], x.T, k=k, **options) for k in (5, columns))
    assert np.array_equal(few.indices, every.indices[:, :5])


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_similarities_stay_within_one(device, metric):
    x, options = normal((60, 384)), {"metric": metric, "devices": device}
    both = np.vstack([x, -x]).T
    assert np.abs(blockmm.matmul(x, both, **options)).max() == 1
    assert np.abs(blockmm.topk(x, both, k=2, absolute=True, **options).values).max() == 1
    assert len(blockmm.threshold(x, both, minimum=-1, **options).values) == 60 * 120


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_exclude_self_follows_a_slice(notices, metric):
    x = normal((ROWS, 200))
    corpus = blockmm.open_matrix(saved("x", x))
    everyone = blockmm.topk(corpus, corpus.T, k=3, exclude_self=True, metric=metric).indices
    for queries, others in ((corpus[130:][5:40], corpus.T), (corpus[135:170], corpus.T[:, :ROWS])):
        found = blockmm.topk(queries, others, k=3, exclude_self=True, metric=metric, verify=True, tile=TILE)
        assert np.array_equal(found.indices, everyone[135:170])
    apart = blockmm.topk(corpus[:2], corpus[2:4].T, k=1, exclude_self=True, metric=metric).indices
    assert np.array_equal(apart, blockmm.topk(x[:2], x[2:4].T, k=1, metric=metric).indices)
    assert "exclude_self" not in notices()
    blockmm.topk(x[135:170].copy(), corpus.T, k=3, exclude_self=True)
    assert "exclude_self drops column i from row i of this 35 × 200 product" in notices()


@pytest.mark.parametrize("metric", ["dot", "correlation", "euclidean"])
def test_vectors_with_nan_are_counted(device, notices, metric):
    x, options = normal((ROWS, DEPTH)), {"metric": metric, "devices": device}
    blockmm.topk(x, x.T, k=1, **options)
    assert "NaN" not in notices()
    x[[3, 150], 5] = np.nan
    blockmm.topk(x, x.T, k=1, **options)
    assert notices().count("2 of the 200 rows") == 1
    bound = {"maximum": 0} if metric == "euclidean" else {"minimum": 1e9}
    blockmm.threshold(x[:3], x.T, **bound, **options)
    assert "2 of the 200 columns" in notices()
    assert "standardize(missing=np.nan)" in notices()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_is_scikit_learns(metric):
    from sklearn.neighbors import NearestNeighbors

    x = normal((60, 9), dtype=float)
    graph = blockmm.topk(x, x.T, k=6, metric=metric).to_scipy()
    found = NearestNeighbors(n_neighbors=4, metric="precomputed").fit(graph).kneighbors()
    expected = NearestNeighbors(n_neighbors=4, metric=metric).fit(x).kneighbors()
    assert np.array_equal(found[1], expected[1])
    assert np.allclose(found[0], expected[0])


@pytest.mark.parametrize("layout", ["C", "F", "zarr", "memory", "standardised"])
@pytest.mark.parametrize("key", [np.s_[7:31], np.s_[:, 3:-2], np.s_[-9:, 10:99], np.s_[20:5]], ids=str)
def test_a_slice_is_lazy_and_right(layout, key):
    x = integers((40, 30))
    zarr.create_array("x.zarr", data=x, chunks=(8, 7))
    source = {"zarr": "x.zarr", "memory": x}.get(
        layout, saved("x", np.asfortranarray(x) if layout == "F" else x)
    )
    matrix = blockmm.open_matrix(source)
    if layout == "standardised":
        matrix, x = matrix.standardize(), (x - x.mean(0)) / x.std(0)
    part = matrix[key]
    assert part.shape == x[key].shape
    assert np.allclose(blockmm.matmul(part, part.T, tile=(16, 16, 16)), x[key] @ x[key].T, atol=1e-4)


def test_slices_have_statistics_and_results_of_their_own():
    x = normal((40, 30), dtype=float)
    matrix = blockmm.open_matrix(saved("x", x))
    for rows in (np.s_[:20], np.s_[20:]):
        assert np.allclose(matrix[rows].standardize().mean, x[rows].mean(0))
    blockmm.matmul(matrix[:20], matrix.T, "c.zarr")
    with pytest.raises(FileExistsError):
        blockmm.matmul(matrix[20:], matrix.T, "c.zarr")


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_that_float64_would_round_are_refused(device, dtype):
    vectors = np.array([[2**53 + 1, 0], [2**53, 0]], dtype)
    with pytest.raises(RangeError, match="whose distances would not be exact"):
        blockmm.matmul(vectors, vectors.T, metric="euclidean", devices=device)


def test_a_rows_best_are_rescored_once_and_few_others_leave_the_device(device, monkeypatch):
    queries, corpus, k = normal((64, 8)), normal((4096, 8)) + 0.5, 10
    rescored, delivered = [], []
    values, put = Filter.values, TopKWriter.put
    monkeypatch.setattr(
        Filter, "values", lambda self, rows, *rest: rescored.append(len(rows)) or values(self, rows, *rest)
    )
    monkeypatch.setattr(
        TopKWriter, "put", lambda self, box, parts: delivered.append(len(parts[0])) or put(self, box, parts)
    )
    found = blockmm.topk(queries, corpus.T, k=k, metric="euclidean", devices=device, tile=(64, 8, 4096))
    assert_nearest(found, distances(queries, corpus), k)
    # Only each row's k-th is rescored twice.
    assert k * len(queries) <= sum(delivered) <= (k + 1) * len(queries)
    assert sum(rescored) <= (k + 2) * len(queries)
