"""float64 from int8 products, against exact arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import blockmm
from blockmm.kernels import emulation
from blockmm.planning.machine import CPU, CUDA
from blockmm.util.tuning import TUNING
from tests.support.helpers import interrupt, normal, product, relative_error, saved
from virtual_cuda import VirtualCard

EMULATED = {"precision": "fp64-emulated"}
U = 2.0**-53


@pytest.fixture
def device(device):
    if device == "cpu" and "emulated on" not in repr(blockmm.plan("9x9:float64", "9x9:float64", **EMULATED)):
        pytest.skip("this processor has no exact int8 instructions")
    return device


def as_integers(x):
    """And the power of two that they are to be divided by."""
    ratios = [value.as_integer_ratio() for value in x.ravel().tolist()]
    scale = max(denominator for _, denominator in ratios)
    return np.array([top * (scale // bottom) for top, bottom in ratios], object).reshape(x.shape), scale


def errors(found, a, b):
    """Of each entry, exactly."""
    (left, first), (right, second) = as_integers(a), as_integers(b)
    difference = np.frompyfunc(
        lambda value, exact: abs(Fraction(value) - Fraction(exact, first * second)), 2, 1
    )
    return difference(np.asarray(found), left @ right).astype(float)


def is_within_bound(found, a, b):
    return (errors(found, a, b) <= a.shape[1] * U * (np.abs(a) @ np.abs(b))).all()


def operands(kind, rows=21, depth=300, columns=19):
    a, b = normal((rows, depth), 1, float), normal((depth, columns), 2, float)
    # All 53 bits are to matter.
    a, b, alternate = a * math.pi, b * math.e, np.arange(depth) % 2 * 2 - 1
    if kind == "positive":
        a, b = np.abs(a), np.abs(b)
    elif kind == "constant":
        a[...], b[...] = np.nextafter(2 / math.sqrt(depth), 0), -0.7
    elif kind == "log-normal":
        a, b = np.exp(a / 3), np.exp(b / 3)
    elif kind == "heavy tails":
        a, b = np.exp(3 * a), np.exp(3 * b)
    elif kind == "k scaled":
        a, b = a * 1e6**alternate, b / 1e6 ** alternate[:, None]
    elif kind == "k scaled either way":
        scales = 1e6 ** np.outer(np.arange(max(rows, columns)) % 2 * 2 - 1, alternate)
        a, b = a * scales[:rows], b * scales[:columns].T
    elif kind == "graded rows":
        a, b = a * np.logspace(-100, 100, rows)[:, None], b * np.logspace(30, -30, columns)
    elif kind == "zeros":
        a[3], b[:, 5], a[:, 7], b[11] = 0, 0, 0, 0
    elif kind == "sparse":
        a, b = a * (a > 6), b * (b > 5)
    elif kind == "subnormal lines":
        a, b = a * 1e-315, b * 1e200
    elif kind == "subnormal entries":
        a[:, ::3] *= 1e-315
    elif kind == "one term, far below its line's peak":
        a[:], b[0], b[2:] = np.eye(depth)[0] * 1e120 + np.eye(depth)[1] * 1e-220, 0, 0
    elif kind == "near overflow":
        a, b = a * 1e300, b * 1e4
    return a, b


TAKEN = [
    "normal",
    "positive",
    "constant",
    "log-normal",
    "k scaled",
    "graded rows",
    "zeros",
    "subnormal entries",
]
LEFT = ["heavy tails", "k scaled either way", "sparse", "subnormal lines", "near overflow"]
LEFT += ["one term, far below its line's peak"]


@pytest.mark.parametrize("kind", TAKEN + LEFT)
def test_every_entry_is_within_float64s_bound(device, kind):
    a, b = operands(kind)
    result = blockmm.matmul(a, b, devices=device, tile=(21, 300, 19), verify=True, **EMULATED)
    assert (result.stats.emulated_pieces, result.stats.native_pieces) == ((1, 0) if kind in TAKEN else (0, 1))
    assert is_within_bound(result, a, b)


@pytest.mark.parametrize("kind", ["heavy tails", "k scaled either way"])
def test_without_the_guard_the_bound_is_missed(device, monkeypatch, kind):
    monkeypatch.setattr(emulation, "min_magnitude_product", lambda depth: 0)
    monkeypatch.setattr("blockmm.runtime.tile_check.TileCheck.compare", lambda *arguments: 0.0)
    a, b = operands(kind)
    assert not is_within_bound(blockmm.matmul(a, b, devices=device, **EMULATED), a, b)


def test_the_bound_holds_on_both_sides_of_the_guard(device):
    taken = set()
    for spread in np.geomspace(10, 1e4, 9):
        a, b = operands("positive", 4, 64, 4)
        scales = spread ** np.equal.outer(np.arange(4) % 2, np.arange(64) % 2)
        result = blockmm.matmul(a := a * scales, b := b * scales.T, devices=device, **EMULATED)
        taken.add(result.stats.emulated_pieces)
        assert is_within_bound(result, a, b)
    assert taken == {0, 1}


@pytest.mark.parametrize("depth", [512, 4096, 40_000])
def test_on_normal_data_the_error_is_within_twice_the_native_one(device, depth):
    side = 12 if depth < 10_000 else 4
    a, b = operands("normal", side, depth, side)
    result, native = (
        blockmm.matmul(a, b, devices=device, tile=(side, depth, side), **options)
        for options in (EMULATED, {})
    )
    assert not result.stats.native_pieces
    assert np.linalg.norm(errors(result, a, b)) < 2 * np.linalg.norm(errors(native, a, b))


@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_ragged_pieces_and_a_value_that_is_not_finite_in_some(device, monkeypatch, orders):
    for traits in (CPU, CUDA):
        monkeypatch.setitem(vars(traits), "piece_side", 16)
    a, b = (
        np.asarray(x, order=order) for x, order in zip(operands("normal", 33, 51, 67), orders, strict=True)
    )
    a[1, 2], b[50, 66] = np.nan, np.inf
    result = blockmm.matmul(a, b, devices=device, tile=(33, 41, 67), **EMULATED)
    # The last step is too thin for the bound.
    assert (result.stats.emulated_pieces, result.stats.native_pieces) == (2, 3)
    assert np.isnan(result[1]).all()
    assert np.array_equal(result[:, 66], a.sum(1) * 0 + a[:, 50] * np.inf, equal_nan=True)
    assert is_within_bound(np.delete(result[:, :66], 1, 0), np.delete(a, 1, 0), b[:, :66])


def test_the_moduli_determine_every_sum():
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(emulation.MODULI, 2))
    # Lines that are parallel, with norms just under a power of two, give the largest sums that there are.
    a = np.outer([1, -1], np.full(64, np.nextafter(1, 0)))
    assert is_within_bound(blockmm.matmul(a, a.T.copy(), **EMULATED), a, a.T)


def test_every_form_and_metric(device):
    x, options = normal((70, 40), 1) + 3, {"devices": device, **EMULATED}
    full, z = product(x, x.T), blockmm.open_matrix(x.astype(float)).standardize()
    distances = np.linalg.norm(x[:, None] - x.astype(float), axis=2)
    for result, expected in (
        (blockmm.matmul(x, x.T, "gram.zarr", tile=(48, 40, 48), **options), full),
        (blockmm.matmul(x, x.T, metric="correlation", **options), np.corrcoef(x)),
        (blockmm.matmul(x, x.T, metric="euclidean", **options), distances),
        (blockmm.matmul(z.T, z, alpha=1 / 70, **options), np.corrcoef(x.T)),
        (blockmm.matmul(x, x.T.copy(), strassen=1, **options), full),
        (blockmm.chain([x, x.T, x], **options), full @ x),
        (blockmm.topk(x, x.T, k=3, **options), np.sort(full)[:, :-4:-1]),
        (blockmm.threshold(x, x.T, minimum=400, **options), full[full >= 400]),
        (blockmm.svd(x, k=2, **options), np.linalg.svd(x.astype(float))[1][:2]),
    ):
        values = np.asarray(getattr(result, "values", getattr(result, "s", result)))
        assert values.dtype == np.float64
        assert relative_error(values, expected) < 1e-13
        assert result.stats.emulated_pieces
    assert blockmm.verify(x, x.T, "gram.zarr").sensitivity < 1e-6


def test_an_operator(device):
    x, v = normal((90, 40), 1), normal((40, 3), 2, float)
    with blockmm.operator(x, devices=device, **EMULATED) as operator:
        assert operator.dtype == np.float64
        assert relative_error(operator.gram(v), product(x.T, x) @ v) < 1e-14
        assert relative_error(operator @ v[:, 0], x @ v[:, 0]) < 1e-14
        assert operator.stats.emulated_pieces >= 3


@pytest.mark.parametrize(
    ("traits", "notice"),
    [({"saturates_int8": True}, "did not pass"), ({"capability": (6, 1)}, "no int8")],
)
def test_a_gpu_without_good_int8_units_uses_float_units(virtual, notices, traits, notice):
    virtual([VirtualCard(**traits)], torch_cuda="12.6")
    a, b = operands("normal")
    result = blockmm.matmul(a, b, **EMULATED)
    assert (result.stats.emulated_pieces, notice in notices()) == (0, True)
    assert is_within_bound(result, a, b)
    lowest = np.full((40, 3000), -128, np.int8)
    assert (np.asarray(blockmm.matmul(lowest, lowest.T.copy())) == 3000 * 128**2).all()


def test_plans_say_where_it_pays():
    def plan(machine, side=50_000, dtype="float64", **options):
        return repr(blockmm.plan(*[f"{side}x{side}:{dtype}"] * 2, machine=machine, **options))

    assert "should pay" in plan("10xRTX3080", **EMULATED)
    assert "fp64-emulated" in plan("10xRTX3080")
    for machine in ("A100", "H100"):
        assert "should not pay" in plan(machine, **EMULATED)
        assert "fp64-emulated" not in plan(machine)
    assert "fp64-emulated" not in plan("RTX3080", 1000) + plan("RTX3080", dtype="float32")


def test_runs_say_where_it_pays(virtual, notices, monkeypatch):
    a, b = operands("normal")
    blockmm.matmul(a, b, devices="cpu", **EMULATED)
    assert "native" in notices()
    virtual(1)
    monkeypatch.setattr(TUNING, "min_seconds_to_try_alternatives", 0)
    monkeypatch.setattr(TUNING, "min_speedup_to_suggest_emulation", 0)
    monkeypatch.setattr("blockmm.runtime.strategy._advise_more_memory", lambda *arguments: "")
    assert "fp64-emulated" in repr(blockmm.matmul(a, b).stats)


@pytest.mark.parametrize(("dtype", "cause"), [(int, "exact integer"), (complex, "real matrices")])
def test_what_it_cannot_take_is_refused(dtype, cause):
    with pytest.raises(ValueError, match=cause):
        blockmm.matmul(np.eye(3, dtype=dtype), np.eye(3, dtype=dtype), **EMULATED)


def test_a_run_resumes_to_the_same_bits(device):
    a, b = operands("normal", 64, 40, 64)
    paths, options = (saved("a", a), saved("b", b)), {"devices": device, "tile": (32, 40, 32), **EMULATED}
    interrupt(lambda: blockmm.matmul(*paths, "c.zarr", **options), after=2)
    with pytest.raises(blockmm.BlockmmError, match="precision was 'fp64-emulated'"):
        blockmm.matmul(*paths, "c.zarr")
    result = blockmm.matmul(*paths, "c.zarr", **options)
    assert result.stats.tiles_resumed
    assert np.array_equal(result, blockmm.matmul(*paths, **options))
