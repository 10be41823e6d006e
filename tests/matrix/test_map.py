"""`Matrix.map`: its operands, how it composes, and where it runs."""

import contextlib
import pickle
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed

import blockmm
from blockmm import open_matrix
from blockmm.errors import InputError, ResultExistsError
from blockmm.matrix.queries import locations_of, resident_bytes
from tests.support.functions import random_function, random_values
from tests.support.helpers import integers, normal, relative_error, saved
from tests.support.inputs import write_hdf5

COUNTS = (np.abs(integers((70, 90))) % 3).astype(np.int8)
TOTALS = COUNTS.sum(1, dtype=np.float32)[:, None]
WEIGHTS = normal(90, 1)


def normalised(v, totals, weights):
    return np.log1p(v / totals * 1e4) * weights


def standardised(x):
    return np.nan_to_num((x - np.nanmean(x, 0, float)) / np.nanstd(x, 0, float))


@pytest.mark.parametrize("order", "CF")
def test_it_composes_with_transposes_subsets_and_other_steps(order):
    x = open_matrix(saved("x", np.asarray(COUNTS, order=order)))
    y, expected = x.map(normalised, TOTALS, WEIGHTS), normalised(COUNTS, TOTALS, WEIGHTS)
    rows = [5, 1, 1, 60]
    np.testing.assert_allclose(y, expected, 1e-6, strict=True)
    expected = np.asarray(y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(y)).T[3:9, rows], expected.T[3:9, rows])
    # A row that was taken twice has a value of the operand for each time.
    np.testing.assert_array_equal(
        y[rows].T.map(np.add, np.arange(4))[:, 1:], (expected[rows].T + range(4))[:, 1:]
    )
    np.testing.assert_allclose(y.standardize(), standardised(expected), atol=1e-5)
    clipped = x.standardize().map(lambda z: np.clip(z, -1, 1))[rows]
    np.testing.assert_allclose(clipped, standardised(COUNTS).clip(-1, 1)[rows], atol=1e-6)
    np.testing.assert_array_equal(y.map(lambda v: v * 1j).conj(), expected * -1j)
    np.testing.assert_array_equal(open_matrix(WEIGHTS).map(np.add, COUNTS[0])[4:], (WEIGHTS + COUNTS[0])[4:])
    assert np.asarray(x[:0].map(normalised, TOTALS[:0], WEIGHTS)).shape == (0, 90)


def test_arrays_are_copied_whether_they_are_passed_or_captured():
    weights, whole = WEIGHTS.copy(), normal(COUNTS.shape)
    y = open_matrix(COUNTS).map(lambda v, w: pd.Series(weights) * v + w + [2], whole)
    expected = weights * COUNTS + whole + [2]
    weights[:] = whole[:] = 0
    np.testing.assert_array_equal(y, expected, strict=True)
    assert resident_bytes(y.view) == weights.nbytes + whole.nbytes + 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.add, np.ones(70)), r"\[:, None\]"),
        ((np.add, np.ones((2, 70, 90))), "does not broadcast"),
        ((np.add, "x.npy"), "is a str"),
        ((np.add, np.array(["a"] * 90)), "has type"),
        ((np.add, np.ma.array(WEIGHTS)), "masked"),
        ((np.log, 2), "must take 2 arguments"),
        ((lambda v, w: v,), "must take 1 argument"),
        (("log",), "takes a function"),
    ],
)
def test_bad_operands_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        open_matrix(COUNTS).map(*arguments)


def test_labels_are_kept_and_checked():
    frame = pd.DataFrame(normal((3, 3)), list("abc"), list("xyz"))
    x = open_matrix(frame)
    for other in (frame.mean(), frame[["x"]], frame, x, open_matrix(frame.mean())):
        y = x.map(np.subtract, other)
        assert (list(y.row_labels), list(y.column_labels)) == (list("abc"), list("xyz"))
        with pytest.raises(InputError, match="another order"):
            x.map(np.subtract, other[::-1])


def test_what_is_declared_missing_stays_missing():
    values = np.where(COUNTS == 0, np.nan, normal(COUNTS.shape))
    x = open_matrix(write_hdf5(Path("x.h5"), np.nan_to_num(values, nan=-9), {"_FillValue": -9.0}))
    for y in (x.map(np.exp), open_matrix(np.ones(values.shape)).map(lambda one, v: one * np.exp(v), x)):
        np.testing.assert_allclose(y.standardize(), standardised(np.exp(values)), atol=1e-6)


def test_an_error_gives_numpys_value_and_one_notice(device, notices):
    x = open_matrix(COUNTS.astype("f4"))
    np.asarray(x.map(lambda v: np.where(v > 0, np.log(v), 0)))
    assert "floating-point" not in notices()
    found = blockmm.matmul(x.map(np.log), np.ones((90, 2), "f4"), tile=(40, 50, 2), devices=device)
    assert (np.asarray(found) == -np.inf).all()
    assert notices().count("divide by zero") == 1


def test_only_the_same_function_and_operands_have_the_same_fingerprint():
    x, other = open_matrix(saved("x", COUNTS)), open_matrix(saved("other", COUNTS))

    def variants():
        return [
            x,
            x.map(lambda v: v + 1),
            x.map(lambda v: v + 2),
            x.map(lambda v: v + 1).map(lambda v: v + 1),
            x.map(np.add, WEIGHTS),
            x.map(np.add, WEIGHTS[::-1]),
            x.map(np.add, other),
            x.map(np.add, other[::-1]),
            x.map(np.subtract, other),
        ]

    prints = [str(each.fingerprint()) for each in variants()]
    assert prints == [str(each.fingerprint()) for each in variants()]
    assert len(set(prints)) == len({each.view.identity for each in variants()}) == len(prints)
    saved("other", COUNTS.astype("int16") + 1)
    assert str(x.map(np.add, open_matrix("other.npy")).fingerprint()) not in prints
    assert x.map(np.add, open_matrix(COUNTS)).fingerprint() is None


def test_a_result_of_another_function_is_not_taken_for_this_one():
    x, b = open_matrix(saved("x", COUNTS)), saved("b", normal((90, 4)))
    blockmm.matmul(x.map(np.multiply, WEIGHTS), b, "c.zarr")
    blockmm.matmul(x.map(lambda v: v * WEIGHTS), b, "c.zarr")
    with pytest.raises(ResultExistsError):
        blockmm.matmul(x.map(np.multiply, -WEIGHTS), b, "c.zarr")


def test_a_matrix_as_an_operand_stays_lazy_and_is_an_input_like_any_other(device):
    values = normal((90, 70))
    x, other = open_matrix(saved("x", COUNTS)), open_matrix(saved("other", values))
    y = x.map(lambda v, u, w: v * u - w, other.standardize().T, WEIGHTS)
    expected = COUNTS * standardised(values).T - WEIGHTS
    assert {path.name for path in locations_of(y.view)} == {"x.npy", "other.npy"}
    found = blockmm.matmul(y[[9, 3, 3]], y.T, devices=device, verify=True)
    assert relative_error(found, expected[[9, 3, 3]] @ expected.T) < 1e-6
    with pytest.raises(InputError, match="shares memory"):
        blockmm.matmul(x.map(np.add, open_matrix(values).T), np.eye(90), values.T)


@pytest.mark.parametrize("dtype", ["int8", "f8"])
def test_a_read_holds_no_more_than_it_declares(dtype):
    x = open_matrix(np.ones((1000, 500), dtype))
    y = x.map(lambda v, w: np.where(v > w, np.exp(v / 3) + np.sin(v / 2), v), np.ones(500))
    into = np.empty(y.shape, y.dtype)
    tracemalloc.start()
    y.view.read(y.selection.box, into)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= y.view.layout.scratch_per_entry * into.size <= into.nbytes


# On a GPU


@pytest.mark.parametrize(
    ("make", "uploaded_type"),
    [
        (lambda x: x.map(normalised, TOTALS, WEIGHTS), "int8"),
        (lambda x: x.map(lambda v: v > 0), "int8"),
        (lambda x: x.map(np.divide, TOTALS)[::-1, 5:].map(np.tanh), "int8"),
        (lambda x: x.standardize(missing=2).map(lambda z: np.clip(z, -1, 1)), "int8"),
        # The subtraction would magnify a GPU's last digits, and torch has no cube root.
        (lambda x: x.map(lambda v, t: np.exp(v / t) - 1, TOTALS), "f4"),
        (lambda x: x.map(lambda v, t: np.cbrt(v / t), TOTALS), "f4"),
    ],
)
def test_a_gpu_is_sent_what_is_stored_if_it_can_map_as_numpy_does(virtual, make, uploaded_type):
    virtual(1)
    y = make(open_matrix(saved("x", COUNTS)))
    expected = np.asarray(y, float)
    b = normal((y.shape[1], 50))
    result = blockmm.matmul(y, b, verify=True)
    assert relative_error(result, expected @ b) < 1e-6
    nbytes = expected.size * np.dtype(uploaded_type).itemsize + b.nbytes
    assert result.stats.bytes_uploaded == result.plan.bytes_uploaded == nbytes


def test_mapped_genotypes_travel_as_bytes(virtual):
    virtual(1)
    calls = np.where(normal(COUNTS.shape) > 2, np.nan, COUNTS)
    to_bed("g.bed", calls)
    y = open_matrix("g.bed").map(lambda g, w: np.where(np.isnan(g), 0, g - w), WEIGHTS)
    expected = np.nan_to_num(calls - WEIGHTS)
    result = blockmm.matmul(y, y.T, verify=True)
    assert relative_error(result, expected @ expected.T) < 1e-6
    assert result.plan.problem.a.panel_bytes == 1


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_reduced_precisions_round_what_was_mapped(virtual, precision):
    virtual(1)
    y = open_matrix(COUNTS).map(normalised, TOTALS, WEIGHTS)
    expected = np.asarray(y, float)
    found = blockmm.matmul(y, y.T, precision=precision, verify=True)
    assert relative_error(found, expected @ expected.T) < 1e-2
    with blockmm.operator(y, precision=precision) as a:
        assert relative_error(a @ WEIGHTS, expected @ WEIGHTS) < 1e-2


def test_a_cpu_beside_a_gpu_maps_its_own_panels(virtual):
    virtual(1)
    y = open_matrix(saved("x", COUNTS)).map(normalised, TOTALS, WEIGHTS)
    found = blockmm.matmul(y.T, y, devices=["cuda:0", "cpu"], tile=(32, 40, 32), verify=True)
    assert relative_error(found, np.asarray(y.T, float) @ np.asarray(y, float)) < 1e-6


def test_a_cpu_maps_as_it_reads():
    y = open_matrix(COUNTS).map(normalised, TOTALS, WEIGHTS)
    assert "mapped as it is multiplied" not in str(blockmm.plan(y, y.T, devices="cpu"))
    assert "mapped as it is multiplied" in str(blockmm.plan(y, y.T, machine="RTX3080"))


def test_passes_map_on_any_device(device):
    y = open_matrix(saved("x", COUNTS)).map(normalised, TOTALS, WEIGHTS)
    expected = np.asarray(y, float)
    for matrix, values in ((y, expected), (y.T, expected.T)):
        with blockmm.operator(matrix, devices=device) as a:
            for dtype in ("f4", "f8", "c8"):
                v, w = (normal((side, 3)).astype(dtype) for side in values.shape[::-1])
                assert relative_error(a @ v, values @ v) < 1e-6
                assert relative_error(a.T @ w, values.T @ w) < 1e-6
    found = blockmm.svd(y, k=3, devices=device)
    np.testing.assert_allclose(found.s, np.linalg.svdvals(expected)[:3], 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_functions_and_tilings_on_a_gpu(virtual, seed):
    virtual(1)
    chance = random.Random(seed)
    rows, depth = chance.randint(2, 150), chance.randint(2, 150)
    shapes = (rows, depth), (rows, 1), (depth,)
    dtypes = ["int8", "uint8", "bool", "int16", "f4", "f4", "f8"]
    ufuncs = [np.tanh, np.arctan, np.square, np.absolute, np.maximum, np.arcsinh, np.cbrt]
    expected = np.array(np.nan)
    while not np.isfinite(expected).all() or expected.shape != shapes[0] or expected.dtype.kind != "f":
        values, *others = (random_values(chance, shape, chance.choice(dtypes)) for shape in shapes)
        function = random_function(chance, 3, chance.randint(1, 4), ufuncs, ["f4", "f8"])
        with np.errstate(all="ignore"), contextlib.suppress(TypeError, OverflowError):
            expected = function(values, *others)
    y = open_matrix(np.asarray(values, order=chance.choice("CF"))).map(function, *others)
    expected = expected.astype(float)
    b = normal((depth, 7))
    for left, right, reference in ((y, y.T, expected.T), (y, open_matrix(b).standardize(), standardised(b))):
        tile = tuple(chance.randint(side // 2 + 1, side) for side in (rows, depth, right.shape[1]))
        found = np.asarray(blockmm.matmul(left, right, tile=tile, verify=True))
        assert (np.abs(found - expected @ reference) <= 1e-5 * (np.abs(expected) @ np.abs(reference))).all()


@pytest.mark.parametrize("word", ["indexes", "nnz", "row_labels"])
def test_a_label_of_a_series_is_not_taken_for_an_attribute(word):
    x = open_matrix(np.ones((2, 3)), column_labels=["p", "q", word])
    weights = pd.Series([1.0, 2, 3], x.column_labels)
    np.testing.assert_array_equal(x.map(np.multiply, weights), [[1, 2, 3]] * 2)
    assert x[:, weights > 1].column_labels.tolist() == ["q", word]
    with pytest.raises(InputError, match="another order"):
        x.map(np.multiply, weights[::-1])


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("astype", [np.astype, lambda v, dtype, copy: v.astype(dtype, copy=copy)])
def test_astype_without_a_copy_gives_the_same_value_another_name(astype, copy):
    def function(v):
        doubled = astype(v, np.float64, copy=copy)
        doubled *= 2
        return doubled + v

    np.testing.assert_array_equal(open_matrix(np.ones((2, 3))).map(function), function(np.ones((2, 3))))


def test_clip_with_out_is_refused():
    with pytest.raises(InputError, match="clip in this way"):
        open_matrix(COUNTS).map(lambda v: np.clip(v, 0, 1, out=v))
