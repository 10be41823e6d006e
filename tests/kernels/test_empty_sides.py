"""A product with a side of 0 is what NumPy gives, whatever its kernel and its form."""

import numpy as np
import pytest

import blockmm

SIDES = [(0, 4, 3), (5, 0, 3), (5, 4, 0)]


def saved_ones(rows, depth, columns, dtype):
    np.save("a.npy", np.ones((rows, depth), dtype))
    np.save("b.npy", np.ones((depth, columns), dtype))
    return "a.npy", "b.npy"


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bool", {}),
        ("uint8", {}),
        ("int32", {}),
        ("complex64", {}),
        ("float32", {"strassen": 1}),
        ("float32", {"precision": "bf16"}),
        ("float64", {"precision": "fp64-emulated"}),
        ("int8", {"metric": "cosine"}),
    ],
    ids=str,
)
def test_dense_products(device, dtype, options):
    for rows, depth, columns in SIDES:
        result = blockmm.matmul(*saved_ones(rows, depth, columns, dtype), devices=device, **options)
        assert np.array_equal(result, np.zeros((rows, columns)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
def test_the_other_functions_sum_nothing_to_zero(device, dtype):
    a, b = saved_ones(5, 0, 3, dtype)
    assert np.array_equal(blockmm.topk(a, b, k=2, devices=device).values, np.zeros((5, 2)))
    assert np.array_equal(blockmm.threshold(a, b, minimum=0, devices=device).values, np.zeros(15))
    assert np.array_equal(blockmm.chain([a, b, np.ones((3, 2), dtype)], devices=device), np.zeros((5, 2)))
    with blockmm.operator(a, devices=device) as operator:
        assert np.array_equal(operator @ np.load(b), np.zeros((5, 3)))
