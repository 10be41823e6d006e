"""Operands that are uploaded as they are stored, and centred and scaled on the device."""

import random

import ml_dtypes
import numpy as np
import pytest

import blockmm
from blockmm.kernels import normalising
from tests.support.helpers import integers, normal, relative_error, saved


def standardised(x, axis, missing=None):
    x = x.astype(np.float64)
    if missing is not None:
        x[x == missing] = np.nan
    return np.nan_to_num((x - np.nanmean(x, axis, keepdims=True)) / np.nanstd(x, axis, keepdims=True))


AXES_AND_ORDERS = [(0, "C"), (1, "C"), (0, "F"), (1, "F")]


@pytest.mark.parametrize(("axis", "order"), AXES_AND_ORDERS)
@pytest.mark.parametrize("mean", [0, 2, 1e4])
def test_any_mean_keeps_the_accuracy_of_float32(device, mean, axis, order):
    assert_accurate_in_float32(device, mean, axis, order, columns=200)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize(("axis", "order"), AXES_AND_ORDERS)
@pytest.mark.parametrize("mean", [0, 2, 1e4])
def test_a_cpus_ways_with_a_few_vectors_keep_that_accuracy_too(mean, axis, order, columns):
    assert_accurate_in_float32("cpu", mean, axis, order, columns)


def assert_accurate_in_float32(device, mean, axis, order, columns):
    x = np.asarray(normal((300, 500), 1) + np.float32(mean), order=order)
    z = blockmm.open_matrix(x).standardize(axis)
    # Weights of one sign add up whatever is left of the means.
    for b in (normal((500, columns), 2), np.abs(normal((500, columns), 2))):
        expected = standardised(x, axis) @ b
        assert relative_error(blockmm.matmul(z, b, devices=device, verify=True), expected) < 2e-6
    assert relative_error(blockmm.matmul(b.T, z.T, devices=device, verify=True), expected.T) < 2e-6


@pytest.mark.parametrize(
    ("mean", "weights", "is_deferred"),
    [(1, normal(4000), True), (1e4, normal(4000), False), (1, np.ones(4000, "f4"), False)],
)
def test_means_are_subtracted_after_the_product_only_where_little_cancels(
    monkeypatch, mean, weights, is_deferred
):
    monkeypatch.setattr(
        normalising, "normalise_then_multiply" if is_deferred else "multiply_then_normalise", None
    )
    x = normal((64, 4000), 1) + np.float32(mean)
    found = blockmm.matmul(blockmm.open_matrix(x).standardize(), weights)
    assert relative_error(found, standardised(x, 0) @ weights) < 2e-6


@pytest.mark.parametrize("depth", [1, 2, 40])
def test_rows_that_equal_the_mean_raise_no_false_alarm(depth):
    x = np.vstack([np.full((100, depth), 1.1), np.full((100, depth), 3.3), np.full((200, depth), 2.2)])
    x, b = x.astype(np.float32), normal((depth, 2))
    z = blockmm.open_matrix(saved("x", x)).standardize()
    assert (
        relative_error(blockmm.matmul(z, b, tile=(40, depth, 2), verify=True), standardised(x, 0) @ b) < 2e-6
    )
    assert blockmm.topk(z, b, k=1, verify=True).values.shape == (400, 1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "int16", "uint16", "float16", ml_dtypes.bfloat16])
def test_an_operand_is_uploaded_as_it_is_stored(virtual, dtype):
    virtual(1)
    x, b = (integers((70, 90)) % 3).astype(dtype), normal((90, 50))
    missing = None if dtype == "bool" else 2
    result = blockmm.matmul(blockmm.open_matrix(x).standardize(missing=missing), b, verify=True)
    assert relative_error(result, standardised(x, 0, missing) @ b) < 1e-6
    assert result.stats.bytes_uploaded == result.plan.bytes_uploaded == x.nbytes + b.nbytes


@pytest.mark.parametrize("size", [1e-42, 1e-25, 1e25, 6e37])
@pytest.mark.parametrize("columns", [1, 40])
def test_magnitudes_at_the_ends_of_float32(device, size, columns):
    x, b = (integers((64, 30), 1, np.float64) * size).astype(np.float32), normal((30, columns))
    found = blockmm.matmul(blockmm.open_matrix(x).standardize(), b, devices=device, verify=True)
    assert relative_error(found, standardised(x, 0) @ b) < 1e-6


@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_fits_its_workspace(seed):
    chance = random.Random(seed)
    rows, depth, columns = (int(2 ** chance.uniform(1, 9.5)) for _ in range(3))
    a, b = normal((rows, depth), 1) + chance.choice([0, 50]), normal((depth, columns), 2)
    axes = [chance.choice([None, 0, 1]), chance.choice([0, 1])]
    chance.shuffle(axes)
    operands, references = [], []
    for x, axis in zip((a, b), axes, strict=True):
        matrix = blockmm.open_matrix(np.asarray(x, order=chance.choice("CF")))
        operands.append(matrix if axis is None else matrix.standardize(axis))
        references.append(x.astype(np.float64) if axis is None else standardised(x, axis))
    tile = tuple(chance.randint(side // 3 + 1, side) for side in (rows, depth, columns))
    found = np.asarray(blockmm.matmul(*operands, tile=tile, verify=True))
    sizes = np.outer(np.linalg.norm(references[0], axis=1) + 1, np.linalg.norm(references[1], axis=0) + 1)
    assert (np.abs(found - references[0] @ references[1]) <= 2e-6 * sizes).all()


def test_a_matrix_is_measured_once():
    x, v = normal((200, 100)), normal(100)
    matrix = blockmm.open_matrix(saved("x", x))
    for operand, metric in ((matrix.standardize(), "dot"), (matrix, "cosine")):
        first, second = (blockmm.matmul(operand, v, metric=metric) for _ in range(2))
        assert first.stats.bytes_read - second.stats.bytes_read == x.nbytes
        assert second.stats.bytes_read == second.plan.bytes_read
        assert np.array_equal(first, second)


def test_an_array_that_may_have_changed_is_measured_again():
    x, v = normal((200, 100)), normal(100)
    z = blockmm.open_matrix(x).standardize()
    blockmm.matmul(z, v)
    x *= 3
    assert relative_error(blockmm.matmul(z, v), standardised(x, 0) @ v) < 1e-6


def test_a_file_that_is_mapped_for_writing_is_measured_again():
    x, v = np.lib.format.open_memmap("x.npy", "w+", np.float32, (4000, 256)), normal(256)
    x[:] = normal(x.shape, 1)
    matrix = blockmm.open_matrix("x.npy")
    before = np.asarray(blockmm.matmul(matrix, v, metric="cosine"))
    # The page is dirty already, so the file's time stays as it is.
    x[1234] *= 64
    try:
        after = np.asarray(blockmm.matmul(matrix, v, metric="cosine"))
    except blockmm.BlockmmError as error:
        assert "was changed" in str(error)  # noqa: PT017
    else:
        assert after == pytest.approx(before, abs=1e-6)
