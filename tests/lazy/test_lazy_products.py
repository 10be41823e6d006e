"""A product that is never stored can be read, searched and saved, and agrees with NumPy and scipy."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from click.testing import CliRunner
from scipy.spatial.distance import cdist

import blockmm
from blockmm.cli.commands import app
from blockmm.errors import InputError, VerificationError
from blockmm.expressions.errors import propagate_errors
from blockmm.expressions.graph import Varies
from blockmm.expressions.tracing import Recorder
from blockmm.forms.mapped import MappedForm, MappedWriter
from blockmm.lazy.source import ProductSource

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((200, 12)).astype(np.float32)
Y = RANDOM.standard_normal((150, 12)).astype(np.float32)
LABELS = RANDOM.integers(3, size=len(X))
TILE = 64, 12, 64


@pytest.fixture
def x():
    np.save("x.npy", X)
    return blockmm.open_matrix("x.npy")


@pytest.fixture
def never_on_host(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("the product was not fused")

    monkeypatch.setattr(ProductSource, "read_selection", refuse)


def gaussian(d):
    return np.exp(-0.05 * d * d)


def other_label(v, row, column):
    return np.where(row == column, np.nan, v)


def assert_largest(found, expected):
    """Compare a search with the largest entries of a full matrix, among which NaN comes last."""
    best = -np.sort(-expected.astype(np.float64))[:, : found.values.shape[1]]
    np.testing.assert_allclose(found.values, best, rtol=1e-5, atol=1e-5)
    chosen = np.take_along_axis(expected, np.asarray(found.indices), 1)
    np.testing.assert_allclose(chosen, best, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex64"])
def test_a_product_has_the_values_and_type_of_matmul(dtype):
    a, b = (20 * X).astype(dtype), (20 * Y.T).astype(dtype)
    expected = np.asarray(blockmm.matmul(a, b))
    lazy = blockmm.open_matrix(a) @ blockmm.open_matrix(b)
    assert lazy.dtype == expected.dtype
    np.testing.assert_allclose(np.asarray(lazy), expected, atol=1e-2)


def test_vectors_lose_their_axes(x):
    v = blockmm.open_matrix(Y[0])
    np.testing.assert_allclose(np.asarray(x @ v), X @ Y[0], atol=1e-5)
    np.testing.assert_allclose(np.asarray((v @ x.T).save("v.npy")), X @ Y[0], atol=1e-5)
    assert v @ v == pytest.approx(Y[0] @ Y[0])


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_distances_that_are_read_do_not_cancel(scale):
    rows = np.random.default_rng(1).standard_normal((40, 700)) + 1e6
    rows[7] = rows[3] + 1e-7
    found = np.asarray(blockmm.open_matrix(rows * scale).pairwise())
    np.testing.assert_allclose(found / scale, cdist(rows, rows), rtol=1e-12 if scale == 1 else 1e-2)


def test_labels_are_those_of_the_rows():
    frame = pandas.DataFrame(X[:4], index=list("abcd"))
    lazy = blockmm.open_matrix(frame).pairwise().map(gaussian)[["d", "b"]]
    saved = lazy.save("k.zarr").to_pandas()
    assert (list(saved.index), list(saved.columns)) == (["d", "b"], list("abcd"))
    assert blockmm.topk(lazy, k=1).to_pandas()["column"].tolist() == ["d", "b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, "columns must match"),
        (lambda x: x.pairwise(x.T), "rows of one length"),
        (lambda x: x.pairwise(metric="manhattan"), "metric"),
        (lambda x: blockmm.topk(x, k=1, metric="cosine"), "pairwise"),
        (lambda x: blockmm.topk(x, k=1, dtype="int64"), "cannot be ranked"),
        (lambda x: blockmm.topk(X[0], k=1), "is a vector"),
        (lambda x: blockmm.topk(np.eye(2, dtype="u8"), k=1), "uint64"),
        (lambda x: blockmm.topk(np.eye(2, dtype="c8"), k=1), "no order"),
        (lambda x: blockmm.plan(x), "give b"),
    ],
)
def test_what_cannot_work_is_refused(x, call, message):
    with pytest.raises(InputError, match=message):
        call(x)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_an_unmapped_search_is_the_search_of_two_operands(x, metric):
    options = {"k": 4, "exclude_self": True}
    first = blockmm.topk(x[20:90], x.T, "near.zarr", metric=metric, **options)
    again = blockmm.topk(x.pairwise(metric=metric)[20:90], out="near.zarr", **options)
    assert again.provenance == first.provenance
    assert again.stats.tiles_resumed


@pytest.mark.usefixtures("never_on_host")
@pytest.mark.parametrize("rows", [slice(None), slice(10, None, 3)])
@pytest.mark.parametrize("absolute", [False, True])
def test_nan_is_a_mask_and_gives_no_notice(devices, notices, absolute, rows):
    points = np.tile(X, (3, 1)) + np.linspace(0, 1, 600, dtype=np.float32)[:, None]
    labels = np.tile(LABELS, 3)
    lazy = blockmm.open_matrix(points).pairwise().map(np.negative).map(other_label, labels[:, None], labels)
    found = blockmm.topk(lazy[rows], k=3, absolute=absolute, verify=True, devices=devices)
    expected = other_label(-cdist(points, points), labels[:, None], labels)[rows]
    if absolute:
        np.testing.assert_allclose(found.values, np.sort(expected)[:, :3], rtol=1e-5)
    else:
        assert_largest(found, expected)
    assert "NaN" not in notices()


def test_minus_infinity_comes_before_nan(device):
    stored = np.array([[np.nan, -np.inf, 1, np.nan]])
    assert blockmm.topk(stored, k=3, devices=device).indices.tolist() == [[2, 1, 0]]
    assert blockmm.threshold(stored, minimum=-np.inf, devices=device).columns.tolist() == [1, 2]


@pytest.mark.usefixtures("never_on_host")
@pytest.mark.parametrize(
    ("function", "is_symmetric"),
    [
        (lambda v, r, c: v / (r * c), True),
        (lambda v, r, c: v / r + c, False),
        (lambda v, r, c: v * (r * c) > 2.5, True),
        (lambda v, r, c: (v / r).astype(np.float16), False),
    ],
)
def test_save_computes_one_triangle_of_a_symmetric_map(x, device, function, is_symmetric):
    weights = 1 + LABELS.astype(np.float32)
    saved = (x @ x.T).map(function, weights[:, None], weights).save("g.zarr", chunks=32, devices=device)
    expected = function(X @ X.T, weights[:, None], weights)
    assert (saved.dtype, saved.provenance["triangle"]) == (expected.dtype, is_symmetric)
    np.testing.assert_allclose(np.asarray(saved), expected, rtol=2e-3, atol=1e-5)


@pytest.mark.usefixtures("never_on_host")
def test_a_map_with_a_stored_matrix_is_fused(x, device):
    bonus = RANDOM.standard_normal((len(Y), len(X)))
    np.save("bonus.npy", bonus)
    lazy = x.pairwise(Y, "dot").map(np.subtract, blockmm.open_matrix("bonus.npy").T)[::2, 5:].T
    found = blockmm.topk(lazy, k=3, tile=TILE, verify=True, devices=device)
    assert_largest(found, (X @ Y.T - bonus.T)[::2, 5:].T)


def test_a_map_that_torch_lacks_is_still_right(x, device):
    def function(v):
        return np.logaddexp(v, 1) * np.sign(v)

    lazy = (x @ x.T).map(function)
    assert_largest(blockmm.topk(lazy, k=3, verify=True, devices=device), function(X @ X.T))
    np.testing.assert_allclose(np.asarray(lazy.save("f.npy")), function(X @ X.T), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "float16", "float64"])
def test_one_stored_matrix_is_searched(device, dtype):
    stored = np.abs(X @ X.T).astype(dtype)
    np.save("g.npy", np.asfortranarray(stored))
    part = blockmm.open_matrix("g.npy")[30:100]
    found = blockmm.topk(part, out="near.zarr", k=2, exclude_self=True, verify=True, devices=device)
    assert_largest(found, np.where(np.eye(len(X)), -1, stored.astype(float))[30:100])
    pairs = blockmm.threshold("g.npy", minimum=1, upper=True, tile=TILE, verify=True, devices=device)
    np.testing.assert_array_equal([pairs.rows, pairs.columns], np.nonzero(np.triu(stored >= 1, 1)))


def test_the_commands_take_one_matrix():
    np.save("g.npy", gram := X @ Y.T)
    for command in ("plan g.npy -k 2", "topk g.npy near.zarr -k 2", "threshold g.npy pairs.csv --minimum 9"):
        assert CliRunner().invoke(app, command).exit_code == 0
    assert_largest(blockmm.open_result("near.zarr"), gram)
    assert len(pandas.read_csv("pairs.csv")) == (gram >= 9).sum()
    assert CliRunner().invoke(app, "topk g.npy -k 2").exit_code == 2


def test_a_stored_matrix_is_searched_within_its_budget():
    plan = blockmm.plan("200000x200000:float32", k=10, host_memory="256MB", devices="cpu")
    assert plan.host_bytes <= 256e6
    assert plan.tile_count > 1


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_precision_applies_to_the_product(x, device, precision):
    lazy = x.pairwise(metric="cosine").map(lambda v: np.where(v > 0.5, np.nan, v))
    found = blockmm.topk(lazy, k=3, precision=precision, verify=True, devices=device)
    assert found.provenance["precision"] == precision
    assert np.median(found.values) == pytest.approx(0.48, abs=0.02)


def test_an_overflow_gives_infinity_and_one_notice(x, device, notices):
    lazy = (x @ x.T).map(lambda v: np.exp(10 * v))
    with np.errstate(over="ignore"):
        expected = np.exp(10 * (X @ X.T))
    np.testing.assert_allclose(np.asarray(lazy.save("e.npy", devices=device)), expected, 1e-3, 1e-30)
    assert notices().count("overflowed") == 1
    assert np.isinf(blockmm.topk(lazy, k=1, verify=True, devices=device).values).any()
    assert notices().count("overflowed") == 2


def test_the_check_finds_a_wrong_map(x, monkeypatch):
    right = MappedForm._mapped
    monkeypatch.setattr(MappedForm, "_mapped", lambda *arguments: right(*arguments).mul_(1.01))
    with pytest.raises(VerificationError):
        blockmm.topk(x.pairwise().map(gaussian), k=3, verify=True)


def test_a_saved_map_is_recognised_and_another_is_not(x):
    x.pairwise().map(gaussian).save("k.npy")
    assert x.pairwise().map(gaussian).save("k.npy").stats.tiles_resumed
    for other in (x.pairwise().map(np.exp), x.pairwise(metric="dot").map(gaussian)):
        with pytest.raises(blockmm.BlockmmError, match="overwrite"):
            other.save("k.npy")


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_interrupted_search_resumes(x, monkeypatch, is_stored):
    lazy = x.pairwise(x[:150]).map(gaussian)
    matrix = lazy.save("k.npy") and "k.npy" if is_stored else lazy
    commit = MappedWriter.commit

    def commit_or_fail(writer, box):
        if box.rows.start >= 128:
            raise KeyboardInterrupt
        return commit(writer, box)

    with monkeypatch.context() as patch:
        patch.setattr(MappedWriter, "commit", commit_or_fail)
        with pytest.raises(KeyboardInterrupt):
            blockmm.topk(matrix, out="near.zarr", k=3, tile=TILE)
    assert not Path("near.zarr").exists()
    found = blockmm.topk(matrix, out="near.zarr", k=3, tile=TILE)
    assert found.stats.tiles_resumed
    assert_largest(found, gaussian(cdist(X, X[:150])))


@pytest.mark.parametrize(
    "function",
    [
        lambda v: np.where(v > 0.5, np.nan, v),
        lambda v: v == 0.5,
        lambda v: 1 / (v - 0.5),
        lambda v: np.sqrt(v - 0.5),
        lambda v: np.floor(4 * v),
        lambda v: np.exp(v) - 1,
        lambda v: np.tan(3 * v),
    ],
)
def test_errors_are_carried_through_a_map(function):
    recorder = Recorder()
    expression = recorder.call(function, [recorder.input(0, np.dtype("f4"), Varies.BY_ENTRY)])
    exact = np.linspace(0, 1, 4001)[None]
    values, bounds = propagate_errors(expression, exact, np.full(exact.shape, 1e-3), {})
    for error in np.linspace(-1e-3, 1e-3, 9):
        with np.errstate(all="ignore"):
            rounded = function((exact + error).astype("f4")).astype(float)
            is_allowed = (np.abs(rounded - values) <= bounds) | np.isinf(bounds)
        assert (is_allowed | (np.isnan(rounded) & np.isnan(values))).all()
    assert np.median(bounds) < 0.05


@pytest.mark.parametrize("b", ["b.zarr", "b.csv"])
def test_a_forgotten_out_never_overwrites_b(b):
    np.save("a.npy", np.eye(4))
    np.savetxt("b.csv", np.eye(4), delimiter=",")
    blockmm.open_matrix("a.npy").save("b.zarr")
    refused = CliRunner().invoke(app, f"topk a.npy {b} -k 2 --overwrite")
    assert refused.exit_code == 2
    assert np.array_equal(blockmm.open_matrix(b), np.eye(4))
    for k in (2, 3):
        assert CliRunner().invoke(app, f"topk a.npy out-{b} -k {k} --overwrite").exit_code == 0
