"""A large product on tensor cores is cut so that nearly all of it has whole 16-byte rows."""

import itertools

import numpy as np
import pytest
import torch

import blockmm
from blockmm.kernels import engine
from blockmm.kernels.cutting import Call, with_aligned_rows
from blockmm.util.tuning import TUNING
from tests.support.helpers import integers, product


@pytest.fixture(autouse=True)
def small_products_are_aligned_too(monkeypatch):
    monkeypatch.setattr(TUNING, "min_side_to_align", 16)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=3)), ids="".join)
def test_the_bulk_has_whole_rows_and_the_calls_make_the_product(orders, accumulate):
    shapes = (37, 45), (37, 51), (51, 45)
    out, a, b = (
        torch.from_numpy(np.array(integers(shape, seed), order=order))
        for seed, (shape, order) in enumerate(zip(shapes, orders, strict=True))
    )
    expected = a @ b + (out if accumulate else 0)
    calls = with_aligned_rows(Call(out, a, b, accumulate), 16)
    for call in calls:
        call.out.addmm_(call.a, call.b, beta=int(call.accumulate))
    assert torch.equal(out, expected)
    bulk = calls[0]
    for matrix, order, shape in zip(bulk[:3], orders, shapes, strict=True):
        axis = 1 if order == "C" else 0
        assert matrix.shape[axis] == shape[axis] // 4 * 4


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("precision", "is_cut"), [("bf16", True), ("tf32", True), ("full", False)])
def test_only_tensor_cores_get_cut_products(virtual, monkeypatch, order, precision, is_cut):
    cuda = virtual(1)
    a, b = np.asarray(integers((77, 91), 1), order=order), np.asarray(integers((91, 75), 2), order=order)
    call_counts = []

    def count_calls(call, row_bytes):
        calls = with_aligned_rows(call, row_bytes)
        call_counts.append(len(calls))
        return calls

    monkeypatch.setattr(engine, "with_aligned_rows", count_calls)
    assert np.array_equal(blockmm.matmul(a, b, precision=precision, tile=(77, 91, 75)), product(a, b))
    assert (3 in call_counts or 4 in call_counts) == is_cut
    assert cuda.odd_products == 0
