"""`matmul`, `chain` and `@` with a lazy product on either side."""

import itertools

import numpy as np
import pandas
import pytest
from scipy.spatial.distance import cdist

import blockmm
from blockmm.expressions.squares import in_terms_of_square
from blockmm.forms.contraction import ContractionNeeds, ContractionWriter
from blockmm.lazy.factored import factored
from tests.support.helpers import integers, interrupt, normal, relative_error, saved

TILE = 32, 16, 32


def gaussian(distances):
    return np.exp(-0.05 * distances * distances)


def kernel(is_symmetric=True, rows=100):
    """Return a lazy Gaussian kernel of stored points, and scipy's values for it."""
    x, y = normal((rows, 16), 1), normal((70, 16), 2)
    lazy = blockmm.open_matrix(saved("x", x)).pairwise(None if is_symmetric else saved("y", y))
    return lazy.map(gaussian), gaussian(cdist(x, x if is_symmetric else y))


def squares(is_symmetric=True):
    """Return a lazy matrix of whole numbers, so that any entry counted twice or not at all shows."""
    x, y = integers((96, 16), 1), integers((70, 16), 2)
    left = blockmm.open_matrix(saved("x", x))
    right, values = (left, x) if is_symmetric else (blockmm.open_matrix(saved("y", y)), y)
    return (left @ right.T).map(lambda g: g * g + 1), (x @ values.T) ** 2 + 1


both_kinds = pytest.mark.parametrize("is_symmetric", [False, True], ids=["general", "symmetric"])


@both_kinds
def test_a_kernel_is_fused_with_thin_weights(devices, is_symmetric):
    lazy, values = kernel(is_symmetric)
    weights = normal((values.shape[1], 3))
    result = blockmm.matmul(lazy, weights, devices=devices, tile=(48, 16, 48), verify=True)
    assert relative_error(result, values @ weights) < 1e-6
    assert "never stored" in repr(result.plan)
    assert ("one triangle" in repr(result.plan)) == is_symmetric


@both_kinds
@pytest.mark.parametrize("out", [None, "c.zarr", "c.npy", "array"])
@pytest.mark.parametrize("width", [(), (3,)], ids=["vector", "matrix"])
def test_either_side_takes_factors_and_any_out(is_symmetric, out, width):
    lazy, values = kernel(is_symmetric)
    weights = normal((*width, len(values)), dtype=np.float64)
    addend = normal((*width, values.shape[1]), 3)
    expected = 2 * weights @ values - addend
    for operands, turn in (((weights, lazy), np.asarray), ((lazy.T, weights.T), np.transpose)):
        target = np.empty(turn(expected).shape) if out == "array" else out
        options = {"alpha": 2, "beta": -1, "addend": turn(addend), "overwrite": True, "verify": True}
        found = np.asarray(blockmm.matmul(*operands, target, tile=TILE, **options))
        assert (found.shape, found.dtype) == (turn(expected).shape, np.float64)
        assert relative_error(found, turn(expected)) < 1e-6


def test_labels_chunks_and_transposes_are_those_of_the_result():
    points = pandas.DataFrame(normal((20, 4)), index=[f"p{n}" for n in range(20)])
    weights = pandas.DataFrame(normal((20, 2)), index=points.index, columns=["u", "v"])
    lazy = blockmm.open_matrix(points).pairwise()
    result = blockmm.matmul(weights, lazy, "c.zarr", transpose_a=True, chunks=(1, 8))
    assert result.array.chunks == (1, 8)
    expected = weights.T @ pandas.DataFrame(cdist(points, points), points.index, points.index)
    found = blockmm.open_result("c.zarr").to_pandas()
    pandas.testing.assert_frame_equal(found, expected, check_dtype=False, check_names=False, atol=1e-4)
    with pytest.raises(blockmm.BlockmmError, match="order"):
        blockmm.matmul(lazy, weights[::-1])


def test_the_operator_streams_a_large_kernel():
    lazy, values = kernel(rows=1100)
    vector = normal(1100)
    assert relative_error(lazy @ vector, values @ vector) < 1e-5
    assert relative_error(vector @ lazy, values @ vector) < 1e-5


@both_kinds
def test_bits_do_not_depend_on_which_lane_finishes_first(is_symmetric):
    lazy, values = kernel(is_symmetric)
    weights = normal((values.shape[1], 3), dtype=np.float64)
    runs = [
        blockmm.matmul(lazy, weights, devices=lanes, tile=(16, 16, 16)) for lanes in ("cpu", "cpu,cpu,cpu")
    ]
    assert np.array_equal(*runs)


@both_kinds
@pytest.mark.parametrize("tile", [TILE, (50, 16, 50)], ids=["same tiles", "other tiles"])
def test_a_resumed_run_counts_each_entry_once(place, is_symmetric, tile):
    lazy, values = squares(is_symmetric)
    weights = integers((values.shape[1], 3))
    operands = lazy, saved("w", weights), place / "c.zarr"
    # In a triangle, this leaves the log of a third tile that never reached the journal.
    interrupt(lambda: blockmm.matmul(*operands, tile=TILE), after=2)
    result = blockmm.matmul(*operands, tile=tile)
    assert result.stats.tiles_resumed == 2
    np.testing.assert_array_equal(result, values @ weights)
    assert place.entries() == ["c.zarr"]
    assert blockmm.matmul(*operands).stats.tiles_computed == 0


@both_kinds
def test_a_lane_may_be_lost_between_any_two_strips(virtual, trusting, monkeypatch, is_symmetric):
    monkeypatch.setattr(ContractionNeeds, "chunks_and_strip_rows", lambda *given: ((8, 3), 8))
    lazy, values = squares(is_symmetric)
    weights = integers((values.shape[1], 3))
    for copies in (1, 2, 4, 5, 7):
        cuda, counter = virtual(2, seed=copies), itertools.count()

        def fail_in_a_drain(card, func, cuda=cuda, counter=counter, copies=copies):
            is_download = "copy_" in str(func) and cuda.stream_on(card).role == "download"
            if card is cuda.cards[0] and is_download and next(counter) == copies:
                card.failure = "GPU is lost"

        cuda.before_operation = fail_in_a_drain
        np.testing.assert_array_equal(
            blockmm.matmul(lazy, weights, devices="all", tile=TILE), values @ weights
        )
        assert cuda.cards[0].failure or copies > 2


def test_verify_finds_a_share_that_was_added_twice(monkeypatch):
    add = ContractionWriter._add

    def add_some_twice(self, rows, share):
        add(self, rows, share * (2 if rows.start == 32 else 1))

    monkeypatch.setattr(ContractionWriter, "_add", add_some_twice)
    with pytest.raises(blockmm.VerificationError):
        blockmm.matmul(kernel(rows=64)[0], normal((64, 2)), tile=TILE, verify=True)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_applies_to_the_product(virtual, self_tests_once, precision):
    virtual(1)
    lazy, values = kernel()
    weights = normal((100, 2))
    found = blockmm.matmul(lazy, weights, precision=precision, verify=True)
    assert 1e-6 < relative_error(found, values @ weights) < 0.02


def test_a_plain_product_is_reassociated():
    x, vector = integers((500, 4)), integers(500)
    z = blockmm.open_matrix(x)
    result = blockmm.matmul(z @ z.T, vector)
    np.testing.assert_array_equal(result, x @ (x.T @ vector))
    assert "in the order A (B C)" in repr(result.plan)
    assert "in the order A (B C)" in repr(blockmm.plan(z @ z.T, vector))


@pytest.mark.parametrize(("budget", "where"), [("64MB", "in memory"), ("3MB", "beside the result")])
def test_a_product_is_stored_once_for_a_wide_operand(budget, where):
    lazy, values = kernel(rows=600)
    weights = normal((600, 300))
    arguments = lazy, saved("w", weights), "c.zarr"
    result = blockmm.matmul(*arguments, host_memory=budget)
    assert relative_error(result, values @ weights) < 1e-5
    for plan in (result.plan, blockmm.plan(*arguments, host_memory=budget)):
        assert f"A is computed once, and its 1.44 MB are stored {where}" in repr(plan)


def test_lazy_products_may_meet_and_nest():
    lazy, values = kernel()
    vector = normal(100)
    assert relative_error(blockmm.matmul(lazy, lazy), values @ values) < 1e-5
    assert relative_error(blockmm.chain([lazy, lazy, vector]), values @ values @ vector) < 1e-5
    assert (
        relative_error(blockmm.matmul(lazy, lazy @ blockmm.open_matrix(vector)), values @ values @ vector)
        < 1e-5
    )
    nested = blockmm.matmul(lazy.pairwise(), vector)
    assert relative_error(nested, cdist(values, values) @ vector) < 1e-5
    assert "A1 is computed once" in repr(nested.plan)
    assert "one triangle" in repr(nested.plan)
    cosines = blockmm.matmul(lazy, lazy, metric="cosine")
    assert relative_error(cosines, 1 - cdist(values, values, "cosine")) < 1e-5


def test_what_cannot_be_fused_is_still_right():
    lazy, values = squares()
    counts = blockmm.matmul(lazy.map(lambda g: g > 50), np.ones(96, int))
    np.testing.assert_array_equal(counts, (values > 50).sum(1))
    assert "computed by the CPU as it is read" in repr(counts.plan)
    phases = integers(96) * 1j
    np.testing.assert_array_equal(blockmm.matmul(lazy, phases), values @ phases)


@both_kinds
def test_an_overflow_gives_one_notice(notices, is_symmetric):
    lazy, values = squares(is_symmetric)
    found = blockmm.matmul(lazy.map(np.exp), np.ones(values.shape[1], np.float32), tile=TILE)
    assert np.isinf(found).all()
    assert notices().count("overflowed") == 1


@pytest.mark.parametrize(
    ("function", "needs_root"),
    [
        (gaussian, False),
        (lambda d: 1 / (1 + (d / 3) ** 2 / 2), False),
        (lambda d: np.log(-(d * np.float64(0.5)) * -d + 1e-9), False),
        (lambda d: d * d * d * d, True),
        (lambda d: np.exp(-d) * d**2, True),
        (lambda d: (d * 1e-15) ** 2, True),
    ],
)
def test_a_function_of_the_squared_distance_takes_no_root(device, function, needs_root):
    # Far from the origin, near pairs and duplicates have to be computed again from their differences.
    x = (
        np.repeat(1000 * normal((7, 16)), 10, 0)
        + normal((70, 16), 1).round() * 0.01 * (np.arange(70) % 3)[:, None]
    )
    x = x.astype(np.float32)
    lazy = blockmm.open_matrix(x).pairwise().map(function)
    assert (in_terms_of_square(factored(lazy).entry_map.expression, -2) is None) == needs_root
    found = blockmm.matmul(lazy, np.eye(70, dtype=np.float32), devices=device, verify=True)
    np.testing.assert_allclose(found, function(cdist(x, x)), rtol=1e-4, atol=1e-36)


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_result_can_be_verified_afterwards(is_plain):
    x = blockmm.open_matrix(normal((30, 16)))
    lazy = x @ x.T if is_plain else x.pairwise().map(gaussian)
    weights = normal((30, 2), dtype=np.float64)
    for operands in ((lazy, weights), (weights.T, lazy)):
        result = blockmm.matmul(*operands, alpha=2)
        assert "right within rounding" in repr(blockmm.verify(*operands, result))
        wrong = np.array(result)
        wrong[1, 1] += 0.1
        with pytest.raises(blockmm.VerificationError):
            blockmm.verify(*operands, wrong, alpha=2)


@both_kinds
@pytest.mark.parametrize(("alpha", "words"), [(1e38, "Inf or NaN"), (1e-50, "too small")])
def test_totals_that_leave_their_range_give_one_notice(notices, is_symmetric, alpha, words):
    lazy, values = kernel(is_symmetric)
    blockmm.matmul(lazy, np.ones(values.shape[1], np.float32), alpha=alpha, tile=TILE)
    assert notices().count(words) == 1


def test_an_overflow_by_alpha_is_not_put_down_to_the_map(notices):
    x = blockmm.open_matrix(np.ones((200, 4), np.float32))
    result = blockmm.matmul((x @ x.T).map(np.sqrt), np.ones((200, 2), np.float32), alpha=1e38)
    assert "never stored" in repr(result.plan)
    assert "too large for float32" in notices()
    assert "function mapped" not in notices()
