"""A matrix as a linear operator: its products, scipy's solvers, what it keeps, and its faults."""

import gc
import os
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from scipy.sparse import linalg

import blockmm
from blockmm.errors import DeviceError, StorageError
from blockmm.formats.raw import RawSource
from blockmm.matrix import standardized
from blockmm.util.tuning import TUNING
from tests.support.helpers import Interruption, fail_on_call, integers, normal, product, relative_error, saved

X = integers((310, 90), 1)
V, W = integers((90, 5), 2), integers((310, 3), 3)


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(TUNING, "max_band_bytes", 16_000)
    monkeypatch.setattr(TUNING, "max_band_bytes_on_cpu", 16_000)


@pytest.fixture
def reads(monkeypatch):
    """The bytes that have really come from files."""
    counted = []

    def counting(real):
        return lambda self, box, *more: (
            counted.append(box.area * self.dtype.itemsize) or real(self, box, *more)
        )

    for name in ("read", "zero_copy_view"):
        monkeypatch.setattr(RawSource, name, counting(getattr(RawSource, name)))
    return lambda: sum(counted)


def assert_multiplies(op, x, tolerance=0):
    v, w = integers((x.shape[1], 5), 2), integers((x.shape[0], 3), 3)
    for found, expected in [
        (op @ v, product(x, v)),
        (op @ v[:, 0], product(x, v[:, 0])),
        (w.T @ op, product(w.T, x)),
        (w[:, 0] @ op, product(w[:, 0], x)),
        (op.H @ w, product(x.conj().T, w)),
        (op.H.T @ v, product(x.conj(), v)),
        (op.gram(v), product(x.conj().T, product(x, v))),
        (op.T.gram(w), product(x.conj(), product(x.T, w))),
        (op.H.T.gram(v), product(x.T, product(x.conj(), v))),
    ]:
        assert found.shape == expected.shape
        assert relative_error(found, expected) <= tolerance


@pytest.mark.parametrize("order", "CF")
def test_every_product(devices, small_bands, order):
    with blockmm.operator(saved("x", np.asarray(X, order=order)), devices=devices) as op:
        assert isinstance(op, linalg.LinearOperator)
        assert (op.shape, op.dtype) == (X.shape, X.dtype)
        assert_multiplies(op, X)
        assert op.stats.bytes_read == X.nbytes


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "float16", "float64", ml_dtypes.bfloat16]
)
def test_stored_types(device, small_bands, dtype):
    x = np.abs(X).astype(dtype)
    with blockmm.operator(x, devices=device) as op:
        assert_multiplies(op, x)


def test_types_promote_as_in_numpy(device, small_bands):
    x, v = normal(X.shape), normal(V.shape, 1, np.float64)
    z = (x + 1j * normal(X.shape, 2)).astype(np.complex64)
    for matrix in (x, z):
        with blockmm.operator(matrix, devices=device) as op:
            assert_multiplies(op, matrix, 1e-6)
            for block in (v, v + 2j * v[::-1], (v + 1j).astype(np.complex64), v[:, ::2]):
                tolerance = 20 * np.finfo(block.dtype).eps
                assert (op @ block).dtype == (matrix @ block).dtype
                assert relative_error(op @ block, product(matrix, block)) < tolerance
                expected = product(matrix.conj().T, product(matrix, block))
                assert relative_error(op.gram(block), expected) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("bf16", 1e-2), ("fp16", 2e-3)])
@pytest.mark.parametrize("scale", [1, 1e8])
def test_reduced_precisions(device, small_bands, precision, tolerance, scale):
    x = normal(X.shape) * np.float32(scale)
    with blockmm.operator(x, devices=device, precision=precision) as op:
        assert_multiplies(op, x, tolerance)
        # cuBLAS need not use tensor cores for a small product.
        assert precision == "tf32" or relative_error(op @ V, product(x, V)) > 1e-5


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "missing"), [("float32", None), ("int8", -4), ("int64", None)])
def test_a_standardised_matrix(device, small_bands, axis, dtype, missing):
    x = np.where(missing == X, np.nan, X.astype(float))
    z = np.nan_to_num((x - np.nanmean(x, axis, keepdims=True)) / np.nanstd(x, axis, keepdims=True))
    view = blockmm.open_matrix(saved("x", X.astype(dtype))).standardize(axis, missing=missing)
    with blockmm.operator(view, devices=device) as op:
        assert_multiplies(op, z, 1e-5)
        assert relative_error(op @ V.astype(float), z @ V) < 1e-13
        assert relative_error(blockmm.matmul(op, V, devices=device), z @ V) < 1e-6


def test_standardising_can_be_switched_and_read():
    x = normal(X.shape, 0, np.float64) * 3 + 5
    x[:, 7] = 2
    matrix, eye = blockmm.open_matrix(x), np.eye(x.shape[1])
    assert np.allclose(blockmm.matmul(matrix.standardize(scale=False), eye), x - x.mean(0))
    z = matrix.standardize(mean=True, scale=True)
    assert np.allclose(z.mean, x.mean(0))
    assert np.allclose(z.scale, np.where(x.std(0), x.std(0), np.inf))
    assert np.allclose(blockmm.matmul(matrix.standardize(mean=False), eye), x / z.scale)
    new = blockmm.open_matrix(x[:9] + 1).standardize(mean=z.mean, scale=z.scale)
    assert np.allclose(blockmm.matmul(new, eye), (x[:9] + 1 - z.mean) / z.scale)
    assert not hasattr(matrix, "mean")


def test_tensors_in_give_tensors_out():
    with blockmm.operator(X) as op, torch.inference_mode():
        v, w = torch.from_numpy(V), torch.from_numpy(W)
        assert torch.equal(op @ v, torch.from_numpy(X @ V))
        assert torch.equal(w.T @ op, torch.from_numpy(W.T @ X))
        assert torch.equal(op.gram(v[:, 0]), torch.from_numpy(X.T @ X @ V[:, 0]))


def test_scipys_solvers(device):
    x, y = normal((120, 30), 0, np.float64), normal(120, 1, np.float64)
    s, start = x.T @ x + np.eye(30), normal((30, 3), 2, np.float64)
    on_x = [
        lambda a: linalg.svds(a, 3, random_state=0)[1],
        lambda a: linalg.lsqr(a, y, atol=1e-12, btol=1e-12)[0],
        lambda a: linalg.lsmr(a, y, atol=1e-12, btol=1e-12)[0],
    ]
    on_s = [
        lambda a: linalg.eigsh(a, 3, v0=start[:, 0])[0],
        lambda a: linalg.lobpcg(a, start.copy(), tol=1e-4, maxiter=200)[0],
        lambda a: linalg.cg(a, y[:30], rtol=1e-12)[0],
    ]
    for matrix, solvers in ((x, on_x), (s, on_s)):
        with blockmm.operator(saved("x", matrix), devices=device) as op:
            for solve in solvers:
                assert relative_error(solve(op), solve(matrix)) < 1e-9


def test_with_half_the_matrix_fitting_a_pass_reads_about_half(reads):
    x = integers((40_000, 512))
    with blockmm.operator(saved("x", x), host_memory=x.nbytes // 2 + (4 << 20), storage_rate="10MB") as op:
        for number in range(3):
            before = reads()
            assert np.array_equal(op @ x[0], x @ x[0])
            assert 0.5 < (reads() - before) / x.nbytes < (0.62 if number else 1.01)
        assert op.stats.bytes_read == reads()
        before = reads()
        assert np.array_equal(blockmm.matmul(op, x[:3].T, storage_rate="1GB"), x @ x[:3].T)
        assert 0.5 < (reads() - before) / x.nbytes < 0.62


def test_cards_keep_first_and_then_the_host(virtual, reads):
    cuda, x = virtual(2), integers((6000, 256))
    budgets = {"device_memory": "2MB", "host_memory": "6MB", "storage_rate": "1MB"}
    with blockmm.operator(saved("x", x), devices="all", **budgets) as op:
        op.gram(x[0])
        first = op.stats
        assert first.bytes_read == first.bytes_uploaded == x.nbytes
        assert relative_error(op.gram(x[0]), product(x.T, x @ x[0])) < 1e-6
        read, uploaded = (getattr(op.stats, name) - x.nbytes for name in ("bytes_read", "bytes_uploaded"))
        assert read < uploaded < 2 / 3 * x.nbytes
        assert all(card.peak <= 2e6 for card in cuda.cards)
    assert cuda.odd_products == cuda.synchronous_copies == 0


def test_a_block_too_wide_for_one_pass_takes_several(device, small_bands):
    v = integers((90, 300))
    with blockmm.operator(X, devices=device) as op:
        assert np.array_equal(op @ v, X @ v)
        assert (op @ v[:, :0]).shape == (310, 0)


def test_column_chunks_are_passed_over_the_other_way():
    x = integers((600, 4000))
    zarr.create_array("x.zarr", data=x, chunks=(600, 50))
    with blockmm.operator("x.zarr", host_memory="6MB") as op:
        assert op._shared.passes.plan.slowdown == 1
        assert_multiplies(op, x, 1e-6)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_corpus_is_prepared_once_for_many_queries(monkeypatch, reads, is_stored):
    corpus, measured, real = normal((500, 24)), [], standardized.measure
    monkeypatch.setattr(standardized, "measure", lambda x, *more: measured.append(x.shape) or real(x, *more))
    with blockmm.operator(saved("x", corpus) if is_stored else corpus) as op:
        for row in range(3):
            assert blockmm.topk(corpus[row:9] * 3, op.T, k=2, metric="cosine").indices[0, 0] == row
        assert len(blockmm.threshold(corpus[:9], op.T, minimum=0.999, metric="cosine").rows) == 9
    assert measured.count(corpus.shape) == 1
    assert reads() == (corpus.nbytes if is_stored else 0)


def test_a_stored_result_is_an_operand():
    with blockmm.operator(blockmm.matmul(X, V, "c.zarr")) as op:
        assert_multiplies(op, X @ V, 1e-6)


def test_a_changed_file_is_noticed_though_it_is_all_in_memory():
    with blockmm.operator(saved("x", X)) as op:
        op @ V
        saved("x", X + 1)
        os.utime("x.npy", (1, 1))
        for use in (op.matmat, op.gram, lambda v: blockmm.matmul(op, v)):
            with pytest.raises(StorageError, match="changed"):
                use(V)


def test_a_lost_card_costs_only_its_own_part(virtual, small_bands, notices):
    cuda = virtual(3)
    with blockmm.operator(saved("x", X)) as op, blockmm.operator("x.npy", devices="all") as spread:
        assert_multiplies(spread, X)
        assert_multiplies(op, X)
        cuda.cards[1].failure = "unspecified fault"
        assert_multiplies(spread, X)
        assert "cuda:1 is left out" in notices()
        assert X.nbytes < spread.stats.bytes_read < 1.5 * X.nbytes
        for card in cuda.cards:
            card.failure = "unspecified fault"
        with pytest.raises(DeviceError, match="none of the named devices"):
            spread @ V
        assert_multiplies(op, X)


def test_a_card_with_less_room_than_planned_keeps_less(virtual, small_bands, notices):
    cuda = virtual(1)
    with blockmm.operator(X, devices="0") as op:
        blockmm.matmul(X, V, devices="0")
        cuda.cards[0].taken_unseen = cuda.cards[0].capacity - 150_000
        assert_multiplies(op, X)
    assert "keeps less" in notices()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_wrong_product_is_caught(virtual, direction):
    cuda = virtual(1)
    with blockmm.operator(X, devices="0") as op:
        op.gram(V)
        cuda.after_product = lambda card, out: len(out) == X.shape[direction == "backward"] and out.add_(1e4)
        with pytest.raises(DeviceError, match="wrong"):
            op.gram(V)


def test_it_goes_on_after_an_interruption(monkeypatch, small_bands):
    with blockmm.operator(saved("x", X)) as op:
        fail_on_call(monkeypatch, RawSource, "read", 3)
        with pytest.raises(Interruption):
            op @ V
        assert_multiplies(op, X)


@pytest.mark.parametrize("is_closed", [True, False])
def test_it_blocks_nobody_and_frees_everything(virtual, is_closed):
    cuda, before = virtual(2), set(threading.enumerate())
    op = blockmm.operator(saved("x", X), devices="all")
    transposed = op.T
    op @ V
    assert np.array_equal(blockmm.matmul(X, V, devices="all"), X @ V)
    assert all(card.allocated for card in cuda.cards)
    if is_closed:
        op.close()
        for use in (lambda: transposed @ W, lambda: blockmm.matmul(transposed, W)):
            with pytest.raises(ValueError, match="closed"):
                use()
    else:
        del op, transposed
        gc.collect()
    cuda.assert_clean()
    deadline = time.monotonic() + 10
    while set(threading.enumerate()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_bad_input():
    x = X.copy()
    x[200, 17] = np.nan
    with blockmm.operator(X) as op, blockmm.operator(x) as holed:
        for wrong in (W, V[None], np.float32(1)):
            with pytest.raises(ValueError, match=r"310 × 90|dimensions"):
                op.gram(wrong)
        assert np.isnan(op @ np.full(90, np.nan)).all()
        with pytest.raises(ValueError, match=r"nan at \[200, 17\].*missing="):
            holed.T @ W
    with pytest.raises(ValueError, match="vector"):
        blockmm.operator(V[:, 0])
    with pytest.raises(ValueError, match=r"give (.*) or more") as refusal:
        blockmm.operator(saved("x", X), host_memory="10kB")
    with blockmm.operator("x.npy", host_memory=str(refusal.value).split("give ")[1][:-8]) as op:
        assert_multiplies(op, X)
