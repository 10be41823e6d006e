"""Singular triplets against LAPACK's, by both methods."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import blockmm
from blockmm.algorithms.svd.factors import FactorWriter
from blockmm.errors import RangeError
from blockmm.formats.zarr_source import ZarrSource
from blockmm.kernels.calibration import Calibration
from blockmm.planning.svd import Eigenproblem, SvdPlan
from blockmm.runtime.passes.local import LocalPasses
from blockmm.util.tuning import TUNING
from tests.support.helpers import (
    Interruption,
    fail_on_call,
    integers,
    normal,
    relative_error,
    run_python,
    saved,
    snapshot,
)


def with_values(values, rows, columns, dtype=np.float32):
    random = np.random.default_rng(0)

    def basis(side):
        parts = random.standard_normal((2, side, len(values)))
        return np.linalg.qr(parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).Q

    return (basis(rows) * values @ basis(columns).conj().T).astype(dtype)


PLAN = Eigenproblem.plan
RANKS = np.arange(1, 151)
TALL = with_values(RANKS**-0.5, 700, 150)
MATRICES = {
    "tall": TALL,
    "wide": with_values(RANKS**-0.5, 150, 700),
    "fortran": np.asfortranarray(TALL),
    "rank-deficient": with_values([3, 2, 1], 400, 150, np.float64),
    "zero": np.zeros((100, 60), np.float32),
    "identity": np.eye(90),
    "clustered": with_values(np.r_[[2] * 4, 1 + 1e-7 * RANKS[:9], 0.5 / RANKS[:100]], 400, 150, np.float64),
    "slowly decaying": with_values(RANKS**-0.02, 400, 150, np.float64),
    "integer": integers((300, 100), 0, np.int8),
    "complex": with_values(1 / RANKS, 400, 150, np.complex64),
    "wide complex": with_values(1 / RANKS, 150, 400, np.complex128),
    "all of it": normal((6, 40)),
}


def predict_gram_seconds(monkeypatch, seconds):
    """Have the planner believe that the Gram product takes this long."""
    monkeypatch.setattr(
        Eigenproblem, "plan", lambda self, passes, budget, _: PLAN(self, passes, budget, seconds)
    )


@pytest.fixture
def krylov(monkeypatch):
    predict_gram_seconds(monkeypatch, math.inf)
    monkeypatch.setattr(TUNING, "svd_block_factors", (1,))
    monkeypatch.setattr(TUNING, "svd_max_blocks", 5)


@pytest.fixture(params=["krylov", "gram"])
def method(request, monkeypatch):
    monkeypatch.setattr(TUNING, "max_band_bytes", 100_000)
    monkeypatch.setattr(TUNING, "max_band_bytes_on_cpu", 100_000)
    monkeypatch.setattr(TUNING, "svd_chunk_bytes", 4000)
    if request.param == "krylov":
        request.getfixturevalue("krylov")
    else:
        can_be_had = property(lambda plan: plan.passes_before_gram < math.inf)
        monkeypatch.setattr(SvdPlan, "starts_with_gram", can_be_had)


def assert_agrees(factors, x, tolerance=None):
    u, s, vt = (np.asarray(part) for part in (factors.u, factors.s, factors.vt))
    x, k = x.astype(np.result_type(x, float)), len(s)
    tolerance = tolerance or 200 * np.finfo(s.dtype).eps
    expected = np.linalg.svd(x, compute_uv=False)[:k]
    slack = tolerance * expected[0]
    assert np.abs(s - expected).max() <= slack
    assert np.abs(u.conj().T @ u - np.eye(k)).max() <= tolerance
    assert np.abs(vt @ vt.conj().T - np.eye(k)).max() <= tolerance
    residuals = [x @ vt.conj().T - u * s, x.conj().T @ u - vt.conj().T * s]
    assert (np.linalg.norm(np.vstack(residuals), axis=0) <= 1.1 * factors.residuals + slack).all()
    assert (factors.residuals <= 3 * math.sqrt(tolerance) * expected[0]).all()
    tie_width = 4 * factors.provenance["tol"] + 1e-6
    assert (vt.real.max(1) >= (1 - tie_width) * np.abs(vt).max(1)).all()
    shares = expected**2 / (np.linalg.norm(x) ** 2 or 1)
    assert np.abs(factors.explained_variance_ratio - shares).max() <= 2 * tolerance


@pytest.mark.parametrize("name", MATRICES)
def test_it_agrees_with_lapack(method, name, notices):
    x = MATRICES[name]
    factors = blockmm.svd(saved("x", x), k=6)
    assert_agrees(factors, x)
    assert factors.u.dtype == np.linalg.svd(x).U.dtype
    assert "converged" not in notices()
    assert ("squaring" in notices()) == (name == "rank-deficient")


def test_on_every_device(method, devices):
    assert_agrees(blockmm.svd(saved("x", TALL), k=6, devices=devices), TALL)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_reduced_precisions(method, device, precision):
    assert_agrees(blockmm.svd(TALL, k=4, devices=device, precision=precision), TALL, 5e-3)


def test_pca(method):
    x = TALL * 50 + 3
    factors = blockmm.svd(blockmm.open_matrix(saved("x", x)).standardize(scale=False), k=5)
    assert_agrees(factors, x - x.mean(0, float))


@pytest.mark.parametrize("out", [None, "f.zarr"])
@pytest.mark.parametrize("name", ["tall", "wide", "fortran"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_pca_keeps_its_mean_and_scale(method, out, name, axis):
    x = MATRICES[name] * 50 + 3
    factors = blockmm.svd(blockmm.open_matrix(saved("x", x)).standardize(axis), out, k=3)
    factors = blockmm.open_result(out) if out else factors
    mean, scale = x.mean(axis, float), x.std(axis, float)
    assert np.allclose(factors.mean, mean, 1e-12, 0)
    assert np.allclose(factors.scale, scale, 1e-12, 0)
    assert_agrees(factors, (x - np.expand_dims(mean, axis)) / np.expand_dims(scale, axis))
    assert factors.to_xarray()["mean"].dims == (("column", "row")[axis],)


def test_the_variance_of_a_subset_and_of_given_statistics(krylov):
    x = blockmm.open_matrix(TALL * 50 + 3)
    for z in (x.standardize()[::2], x.standardize(mean=1, scale=2), x.standardize(scale=RANKS - 1)):
        assert_agrees(blockmm.svd(z, k=3), np.asarray(z))


def test_a_stored_pca_projects_new_rows_whose_labels_agree():
    frame = pd.DataFrame(normal((80, 5)) * RANKS[:5] + 50, columns=list("abcde")).assign(constant=2.0)
    blockmm.svd(blockmm.open_matrix(frame).standardize()[:60], "pca.zarr", k=2)
    pca = blockmm.open_result("pca.zarr")
    new = blockmm.open_matrix(frame[:9]).standardize(mean=pca.mean, scale=pca.scale)
    assert np.allclose(blockmm.matmul(new, pca.vt, transpose_b=True), pca.u[:9] * pca.s)
    with pytest.raises(ValueError, match="order"):
        blockmm.open_matrix(frame[frame.columns[::-1]]).standardize(mean=pca.mean, scale=pca.scale)
    plain = blockmm.svd(frame, k=2)
    assert plain.mean is plain.scale is None


@pytest.mark.parametrize(("spike", "noise", "tol"), [(0.008, 0, None), (0.05, 0, 0.02), (0.008, 5e-4, None)])
def test_a_value_that_barely_stands_out_is_found(krylov, spike, noise, tol):
    values = 1 + noise * np.random.default_rng(0).random(2000, np.float32)
    values[77] = 1 + spike
    factors = blockmm.svd(np.diag(values), k=1, tol=tol)
    assert factors.s[0] == pytest.approx(1 + spike, abs=1e-5)
    assert factors.vt[0, 77] > 0.999


@pytest.mark.parametrize("shape", [(400, 150), (100, 3000)])
def test_equal_and_opposite_loadings_give_every_seed_the_same_signs(method, shape):
    half = with_values(1 / RANKS[:60], shape[0], shape[1] // 2)
    for seed in range(3):
        vt = blockmm.svd(np.hstack([half, -half]), k=6, seed=seed).vt
        first_half = vt[:, : half.shape[1]]
        assert (first_half.max(1) > 0.99 * np.abs(vt).max(1)).all()


def test_a_seed_repeats_the_result_and_another_gives_the_same_signs(krylov):
    first, again, other = (blockmm.svd(TALL, k=5, seed=seed) for seed in (3, 3, 4))
    assert np.array_equal(first.u, again.u)
    assert 0 < relative_error(other.u, first.u) < 1e-2
    assert blockmm.svd(TALL, k=5, tol=0.05).passes < first.passes


def test_the_cost_model_chooses_the_block_and_the_method():
    def plan(shape, k, **options):
        np.lib.format.open_memmap("x.npy", "w+", np.float32, shape)

        def stop_with_plan(*arguments):
            raise Interruption(PLAN(*arguments))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Eigenproblem, "plan", stop_with_plan)
            with pytest.raises(Interruption) as stop:
                blockmm.svd("x.npy", k=k, host_memory="3GB", **options)
        return stop.value.args[0]

    assert plan((1_000_000, 64), 20).starts_with_gram
    fast, slow = (plan((200_000, 20_000), 20, storage_rate=rate) for rate in ("100GB", "100MB"))
    assert not fast.starts_with_gram
    assert fast.block < slow.block


def test_a_flat_spectrum_falls_back_on_the_gram_product(krylov, monkeypatch):
    monkeypatch.setattr(TUNING, "factorisation_rate", math.inf)
    monkeypatch.setattr(Eigenproblem, "expected_passes", lambda *arguments: 2)
    monkeypatch.setattr(SvdPlan, "starts_with_gram", False)
    predict_gram_seconds(monkeypatch, 0)
    factors = blockmm.svd(x := MATRICES["slowly decaying"], k=6)
    assert_agrees(factors, x)
    assert factors.passes == 3 + 1 + 1


def test_it_says_when_it_has_not_converged(krylov, monkeypatch, notices):
    monkeypatch.setattr(TUNING, "svd_max_passes", 2)
    factors = blockmm.svd(x := MATRICES["slowly decaying"], k=6)
    assert "have not converged after 3 passes" in notices()
    values = np.linalg.svd(x, compute_uv=False)
    assert (np.abs(factors.s[:, None] - values).min(1) <= factors.residuals).all()


def test_it_says_when_squaring_has_cost_digits(method, notices):
    values = 10.0 ** -RANKS[:7]
    x = with_values(values, 300, 100)
    factors = blockmm.svd(x, k=6)
    assert "3 of the 6 singular values are under" in notices()
    assert (np.abs(factors.s - values[:6]) <= factors.residuals + 1e-8).all()
    assert np.allclose(blockmm.svd(x, k=4, dtype="float64").s, values[:4], 1e-4, 0)


def test_small_values_with_small_residuals_get_no_notice(method, notices):
    x = with_values(np.r_[1, 0.03 * RANKS[:99] ** -0.1], 300, 100)
    factors = blockmm.svd(x, k=6)
    assert np.allclose(factors.s, np.linalg.svd(x.astype(float), compute_uv=False)[:6], 1e-5, 0)
    assert "singular values" not in notices()


@pytest.mark.parametrize(
    ("shape", "k", "options"),
    [
        ((3600, 500), 10, {"host_memory": "6MB", "storage_rate": "50MB"}),
        ((60_000, 64), 2, {"host_memory": "8MB"}),
        ((6000, 64), 60, {"host_memory": "2MB"}),
    ],
)
def test_a_tight_budget_that_holds_the_gram_matrix_takes_two_reads(shape, k, options, monkeypatch):
    # The choice depends on the machine, so this fixes one of two cores.
    calibration = Calibration("torch", "torch", {"float32": 1e11, "float64": 5e10}, 32)
    monkeypatch.setattr("blockmm.runtime.hardware.discovery.calibrate", lambda cores: calibration)
    monkeypatch.setattr("blockmm.util.host.usable_cores", lambda: 2)
    x = normal(shape)
    factors = blockmm.svd(saved("x", x), "f.zarr", k=k, devices="cpu", **options)
    assert factors.passes == 2
    assert factors.stats.bytes_read <= 2 * x.nbytes
    assert_agrees(factors, x)


def test_a_file_that_is_chunked_across_the_bands_is_staged_or_its_reads_are_reported(notices):
    x = with_values([5, 2, 1], 24, 20_000)
    zarr.create_array("x.zarr", data=x, chunks=(1, 20_000))
    options = {"k": 1, "devices": "cpu", "host_memory": "3MB"}
    decoded = []
    read = ZarrSource.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ZarrSource, "read", lambda *given: decoded.append(len(given[1].rows)) or read(*given))
        staged = blockmm.svd("x.zarr", "f.zarr", **options)
        assert (sum(decoded), "slow" in notices()) == (24, False)
        decoded.clear()
        direct = blockmm.svd("x.zarr", **options)
    assert direct.stats.bytes_read == sum(decoded) * x[0].nbytes > staged.stats.bytes_read
    assert_agrees(staged, x)


def test_statistics_of_an_array_in_memory_are_measured_once(monkeypatch):
    monkeypatch.setattr(SvdPlan, "starts_with_gram", True)
    plain = blockmm.svd(TALL, k=3)
    standardized = blockmm.svd(blockmm.open_matrix(TALL).standardize(), k=3)
    assert standardized.stats.bytes_read - plain.stats.bytes_read == TALL.nbytes


@pytest.mark.parametrize("name", ["tall", "wide"])
def test_stored_factors(method, name, notices):
    x = MATRICES[name]
    first = blockmm.svd(saved("x", x), "f.zarr", k=6, compressor="zstd")
    assert_agrees(first, x)
    assert np.array_equal(zarr.open_group("f.zarr")["s"], first.s)
    assert not Path("f.zarr.partial").exists()
    assert first.stats.bytes_written >= first.u.nbytes + first.vt.nbytes
    again = blockmm.svd("x.npy", "f.zarr", k=6, compressor="zstd")
    assert (again.stats.bytes_read, again.passes) == (0, first.passes)
    with pytest.raises(FileExistsError):
        blockmm.svd("x.npy", "f.zarr", k=5, compressor="zstd")
    Path("f.zarr/u/c.0.0").unlink()
    assert_agrees(blockmm.svd("x.npy", "f.zarr", k=6, compressor="zstd"), x)
    assert "damaged" in notices()
    assert len(blockmm.svd("x.npy", "f.zarr", k=5, overwrite=True).s) == 5


@pytest.mark.parametrize("is_damaged", [False, True])
def test_it_resumes_from_its_last_pass(krylov, monkeypatch, notices, is_damaged):
    whole = blockmm.svd(saved("x", TALL), k=6)
    fail_on_call(monkeypatch, LocalPasses, "run", 4)
    with pytest.raises(Interruption):
        blockmm.svd("x.npy", "f.zarr", k=6)
    assert not Path("f.zarr").exists()
    with pytest.raises(FileExistsError, match="k was 6"):
        blockmm.svd("x.npy", "f.zarr", k=7)
    if is_damaged:
        with open("f.zarr.partial/aside/sum-3", "r+b") as file:
            file.write(b"damage")
    resumed = blockmm.svd("x.npy", "f.zarr", k=6)
    assert ("3 passes done" in notices()) != is_damaged
    assert (resumed.stats.tiles_computed < whole.stats.tiles_computed) != is_damaged
    assert np.array_equal(resumed.u, whole.u)


def test_a_run_that_stopped_in_its_last_pass_still_gets_the_total_variance(krylov, monkeypatch, devices):
    monkeypatch.setattr(TUNING, "max_band_bytes", 100_000)
    monkeypatch.setattr(TUNING, "max_band_bytes_on_cpu", 100_000)
    monkeypatch.setattr(TUNING, "svd_chunk_bytes", 4000)
    fail_on_call(monkeypatch, FactorWriter, "write", 1)
    with pytest.raises(Interruption):
        blockmm.svd(saved("x", TALL), "f.zarr", k=6, devices=devices)
    assert_agrees(blockmm.svd("x.npy", "f.zarr", k=6, devices=devices), TALL)


def test_progress_ends_at_its_total(method):
    events = []
    blockmm.svd(TALL, k=3, progress=events.append)
    assert events[0].done == 0 < events[-1].done == events[-1].total
    assert any(0 < event.done < event.total for event in events)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "from 1 to 150"),
        ({"k": 151}, "from 1 to 150"),
        ({"k": 2.0}, "give an int"),
        ({"k": 2, "tol": 0}, "between 0 and 1"),
        ({"k": 2, "seed": -1}, "seed"),
        ({"k": 2, "dtype": "int32"}, "cannot hold"),
        ({"k": 2, "out": "f.npy"}, "ends in .zarr"),
        ({"k": 2, "out": "x.npy/f"}, "input|folder"),
    ],
)
def test_refusals_leave_nothing(options, message):
    before = saved("x", TALL) and snapshot()
    with pytest.raises(ValueError, match=message):
        blockmm.svd("x.npy", **options)
    assert snapshot() == before


def test_a_full_disk_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr("blockmm.store.folder.Folder.free_bytes", lambda self: 10_000)
    with pytest.raises(ValueError, match="make room"):
        blockmm.svd(TALL, "f.zarr", k=6)
    assert not snapshot()


def test_a_refused_budget_names_one_that_works():
    x = TALL[:160]
    with pytest.raises(ValueError, match="too small") as refusal:
        blockmm.svd(saved("x", x), k=6, host_memory="100kB")
    advised = re.search("give (.*) or more", str(refusal.value))[1]
    assert_agrees(blockmm.svd("x.npy", k=6, host_memory=advised), x)


def test_nan_is_located_and_can_be_counted_as_missing(method):
    x = TALL.copy()
    x[123, 45] = np.nan
    matrix = blockmm.open_matrix(saved("x", x))
    for operand in (matrix, matrix.standardize()):
        with pytest.raises(ValueError, match=r"nan at \[123, 45\].*missing="):
            blockmm.svd(operand, k=3)
    centred = np.nan_to_num(x - np.nanmean(x, 0, float))
    assert_agrees(blockmm.svd(matrix.standardize(missing=np.nan, scale=False), k=3), centred)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_beyond_the_type_are_an_error(method, scale):
    x = TALL * np.float32(scale)
    with pytest.raises(RangeError, match="wider dtype"):
        blockmm.svd(x, k=3)
    assert_agrees(blockmm.svd(x, k=3, dtype="float64"), x)


def test_a_killed_process_goes_on_from_its_last_pass(krylov, notices):
    killed = f"""
import os, blockmm
from blockmm.planning.svd import SvdPlan
from blockmm.store.journal import Journal
from blockmm.util.tuning import TUNING
SvdPlan.starts_with_gram = False
TUNING.svd_block_factors = (1,)
save = Journal.save_sums
Journal.save_sums = lambda *given: save(*given) or (given[2] == 2 and os.kill(os.getpid(), 9))
blockmm.svd({saved("x", TALL)!r}, "f.zarr", k=6)
"""
    assert run_python("-c", killed).returncode == -9
    assert_agrees(blockmm.svd("x.npy", "f.zarr", k=6), TALL)
    assert "2 passes done" in notices()
