"""`operator`, `svd` and `describe` of a product that is never stored, against scipy, NumPy and pandas."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy.spatial.distance import cdist

import blockmm
from blockmm.errors import BudgetError, DeviceError
from blockmm.lazy.source import ProductSource
from blockmm.planning import fused_passes
from blockmm.planning.layout import Scratch
from blockmm.runtime.hardware import disks
from blockmm.runtime.passes.fused import FusedPasses
from blockmm.util.tuning import TUNING
from tests.algorithms.test_svd import assert_agrees
from tests.support.helpers import Interruption, fail_on_call, integers, normal, relative_error, saved

X, Y = normal((90, 12), 1), normal((50, 12), 2)
WEIGHTS = np.linspace(1, 2, len(X), dtype=np.float32)


def gaussian(distances):
    return np.exp(-0.05 * distances * distances)


def kernel(x, y=None):
    return blockmm.open_matrix(x).pairwise(y, metric="euclidean").map(gaussian)


def matrices(*arrays):
    return map(blockmm.open_matrix, arrays)


def cases():
    """Yield lazy matrices, each with its entries in float64."""
    x, y = matrices(saved("x", X), Y)
    wide = X.astype(float)
    yield kernel(x), gaussian(cdist(X, X))
    yield kernel(x, y).T[::2], gaussian(cdist(Y, X))[::2]
    yield x.pairwise(metric="cosine"), 1 - cdist(X, X, "cosine")
    yield (x @ x.T).map(lambda g, w: np.tanh(g / 9) * w, WEIGHTS), np.tanh(wide @ X.T / 9) * WEIGHTS
    counts = blockmm.open_matrix(integers((60, 8), 3, np.int8))
    yield (
        (counts @ counts.T).map(lambda g: g > 3),
        (np.asarray(counts, float) @ np.asarray(counts).T > 3) * 1.0,
    )


@pytest.fixture(autouse=True)
def small_tiles_and_no_copy(monkeypatch):
    monkeypatch.setattr(TUNING, "max_fused_side", 48)
    monkeypatch.setattr(TUNING, "max_fused_side_on_cpu", 48)
    monkeypatch.setattr(fused_passes, "_STRIP_ENTRIES_ON_CPU", 1500)
    monkeypatch.setattr(TUNING, "min_seconds_to_try_alternatives", np.inf)


@pytest.fixture
def no_host_reads(monkeypatch):
    monkeypatch.setattr(ProductSource, "read_selection", lambda *_: pytest.fail("the host computed entries"))


def assert_multiplies(op, entries, tolerance=2e-5):
    v, w = normal((entries.shape[1], 3), 4), normal((len(entries),), 5, np.float64)
    assert relative_error(op @ v, entries @ v) < tolerance
    assert relative_error(op.T @ w, entries.T @ w) < tolerance
    assert relative_error(op.gram(v), entries.conj().T @ (entries @ v)) < tolerance


def test_an_operator_multiplies_without_reading_the_product(device, no_host_reads):
    for lazy, entries in cases():
        with blockmm.operator(lazy, devices=device) as op:
            assert_multiplies(op, entries)


@pytest.mark.parametrize("rows", [96, 144, 150])
def test_a_symmetric_one_computes_one_triangle_on_several_lanes(rows, no_host_reads):
    x = normal((rows, 12), 1)
    with blockmm.operator(kernel(x), devices="cpu,cpu,cpu") as op:
        first = op @ x
        assert op.stats._tally.counts["work"] < 0.76 * rows * rows * X.shape[1]
        assert np.array_equal(first, op @ x)
        assert_multiplies(op, gaussian(cdist(x, x)))


def test_the_operands_stay_on_the_gpus(virtual, trusting):
    virtual(2)
    with blockmm.operator(kernel(saved("x", X)), devices="all") as op:
        op @ WEIGHTS
        first = op.stats
        assert X.nbytes <= first.bytes_uploaded <= 2 * X.nbytes
        assert relative_error(op @ X, gaussian(cdist(X, X)) @ X) < 2e-5
        assert (op.stats.bytes_uploaded, op.stats.bytes_read) == (first.bytes_uploaded, X.nbytes)


def test_operands_that_do_not_fit_are_uploaded_again(virtual, trusting):
    cuda, x = virtual(1), normal((64, 2000), 6) / 10
    with blockmm.operator(kernel(saved("x", x)), devices="0", device_memory="1.6MB") as op:
        assert relative_error(op @ x[:, 0], gaussian(cdist(x, x)) @ x[:, 0]) < 2e-5
        assert op.stats.bytes_uploaded > x.nbytes == op.stats.bytes_read
    assert cuda.cards[0].peak <= 1.6e6
    with pytest.raises(BudgetError, match="device_memory on cuda:0 is 50"):
        blockmm.operator(kernel(x), devices="0", device_memory="50kB")


def test_a_lost_gpu_is_replaced_and_a_wrong_one_is_caught(virtual, trusting, notices):
    cuda = virtual(2)
    with blockmm.operator(kernel(X), devices="all") as op:
        op @ WEIGHTS
        cuda.cards[1].failure = "unspecified fault"
        assert relative_error(op @ WEIGHTS, gaussian(cdist(X, X)) @ WEIGHTS) < 2e-5
        assert "cuda:1 is left out" in notices()
        cuda.after_product = lambda card, out: out.add_(10)
        with pytest.raises(DeviceError, match="wrong"):
            op @ WEIGHTS


def test_a_plain_product_is_applied_factor_by_factor(device, no_host_reads):
    z = (X + 1j * X[::-1]).astype(np.complex64)
    x, y, c = matrices(saved("x", X), Y, z)
    for lazy, entries in (
        (x @ x.T, X @ X.T),
        (x.T @ x, X.T @ X),
        (c @ y.T, z @ Y.T),
        (x @ y.T @ y, X @ Y.T @ Y),
    ):
        with blockmm.operator(lazy, devices=device) as op:
            assert_multiplies(op, entries)
    with blockmm.operator(x @ x.T, devices=device) as op:
        op @ WEIGHTS
        assert (op.stats._tally.counts["work"], op.stats.bytes_read) == (2 * X.size, X.nbytes)


@pytest.mark.parametrize("place", ["memory", "scratch"])
def test_a_product_that_is_slow_to_compute_is_stored_once(place, monkeypatch, notices, no_host_reads):
    monkeypatch.setattr(TUNING, "min_seconds_to_try_alternatives", 0)
    monkeypatch.setattr(disks, "temporary_space", lambda rate: Scratch(Path.cwd(), 1 << 30, 3e9, 3e9))
    x = normal((1200, 12), 7)
    with blockmm.operator(kernel(x), host_memory="10MB" if place == "scratch" else "1GB") as op:
        assert "is computed once and stored, as 5.8 MB in" in notices().replace("5.76", "5.8")
        assert len(list(Path().glob("blockmm-*/product.npy"))) == (place == "scratch")
        assert_multiplies(op, gaussian(cdist(x, x)))
    assert not list(Path().glob("blockmm-*"))


def assert_factorises(factors, entries):
    assert_agrees(factors, entries)
    assert np.allclose(factors.explained_variance_ratio, factors.s**2 / (entries**2).sum(), rtol=1e-4)


def test_svd(device, no_host_reads):
    x, y = matrices(X, Y)
    assert_factorises(blockmm.svd(kernel(x), k=3, devices=device), gaussian(cdist(X, X)))
    for lazy, entries in (y @ x.T, Y @ X.T), (x.T @ x[:, :9], X.T @ X[:, :9]):
        assert_factorises(blockmm.svd(lazy, k=3, devices=device), entries.astype(float))


def test_an_svd_resumes_and_writes_its_long_vectors_in_parts(monkeypatch, notices, no_host_reads):
    monkeypatch.setattr(TUNING, "svd_chunk_bytes", 600)
    lazy = kernel(saved("x", X), saved("y", Y))
    with monkeypatch.context() as failing:
        fail_on_call(failing, FusedPasses, "run", 3)
        with pytest.raises(Interruption):
            blockmm.svd(lazy, "f.zarr", k=3)
    assert_factorises(blockmm.svd(lazy, "f.zarr", k=3), gaussian(cdist(X, Y)))
    assert "resuming" in notices()


def assert_describes(lazy, entries, axis, **options):
    table = pandas.DataFrame(entries if axis == 0 else entries.T)
    expected = table.count(), (table.fillna(0) != 0).sum(), table.sum(), table.mean(), table.var(ddof=0)
    found = lazy.describe(axis, **options)
    for name, column in zip(found, (*expected, table.min(), table.max()), strict=True):
        np.testing.assert_allclose(found[name], column, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("axis", [0, 1])
def test_describe(axis, device, no_host_reads):
    x, y = matrices(X, Y)
    sums = X.astype(float) @ Y.T
    masked = (x @ y.T).map(lambda g: np.where(g > 6, g, np.nan)), np.where(sums > 6, sums, np.nan)
    for lazy, entries in [*cases(), masked, (x @ y.T, sums)]:
        assert_describes(lazy, entries, axis, devices=device)


@pytest.mark.parametrize(("offset", "scale"), [(1e12, 1), (0, 1e150), (0, 1e-150)])
def test_describe_keeps_a_variance_from_cancelling_or_overflowing(offset, scale, device):
    counts = integers((40, 8), 3, np.float64)
    (x,) = matrices(counts)
    found = (x @ x.T).map(lambda g: g * scale + offset).describe(1, devices=device)
    np.testing.assert_allclose(found["var"], (counts @ counts.T).var(1) * scale**2, rtol=1e-9)


def test_standardize_takes_the_statistics_that_describe_left(monkeypatch):
    lazy = kernel(saved("x", X), saved("y", Y))
    lazy.describe()
    monkeypatch.setattr("blockmm.matrix.statistics.take_moments", lambda *_: pytest.fail("measured again"))
    entries = gaussian(cdist(X, Y))
    assert relative_error(np.asarray(lazy.standardize()), (entries - entries.mean(0)) / entries.std(0)) < 1e-4


@pytest.mark.parametrize(("offset", "scale"), [(1000, 1), (0, 1e25)], ids=["terms cancel", "scales cancel"])
def test_the_explained_variance_of_a_plain_product_survives_cancellation(offset, scale):
    a, b = normal((40, 6), 1), normal((6, 30), 2)
    a[:, :2] += offset
    b[0], b[1] = 3.3, -3.3
    a, b = a / np.float32(scale), b * np.float32(scale)
    squares = np.linalg.svd(a.astype(float) @ b, compute_uv=False) ** 2
    found = blockmm.svd(blockmm.open_matrix(a) @ blockmm.open_matrix(b), k=3)
    np.testing.assert_allclose(found.explained_variance_ratio, squares[:3] / squares.sum(), rtol=1e-3)
