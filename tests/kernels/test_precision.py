"""Reduced precisions, Strassen and every type, against float64 and Python's integers."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blockmm
from blockmm.kernels import calibration
from blockmm.kernels.libraries import available_libraries
from blockmm.planning.machine import CPU, CUDA
from blockmm.runtime.hardware import discovery
from tests.support.helpers import integers, normal, product, relative_error, run_python
from virtual_cuda import VirtualCard

MODES = [
    {"precision": precision, "strassen": levels}
    for precision in ("full", "tf32", "bf16", "fp16")
    for levels in (0, 1, 2)
]


def with_processor(monkeypatch, library="torch", **units):
    found = calibration.Calibration(library, library, {"float32": 1e11, "float64": 5e10, **units})
    monkeypatch.setattr(discovery, "calibrate", lambda cores: found)


@pytest.mark.parametrize("panels", [1, 500])
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({}, 0, 2e-6),
        ({"strassen": 1}, 0, 5e-6),
        ({"strassen": 2}, 0, 5e-6),
        ({"precision": "tf32"}, 1e-4, 3.3e-4),
        ({"precision": "fp16"}, 1e-4, 3.3e-4),
        ({"precision": "bf16"}, 1e-3, 2.6e-3),
    ],
    ids=str,
)
def test_error_on_normal_data(device, monkeypatch, options, least, most, panels):
    with_processor(monkeypatch)
    if device == "all":
        # A virtual GPU's steps are slow. Sums that were rounded to 16 bits would show in far fewer.
        panels = min(panels, 32)
    a, b = normal((64, 8192), 1), normal((8192, 64), 2)
    result = blockmm.matmul(a, b, devices=device, tile=(64, 8192 // panels, 64), **options)
    assert result.dtype == np.float32
    if options.get("precision") == "tf32" and device == "0":
        least = 0  # a real GPU may take so small a product without its tensor cores
    assert least < relative_error(result, product(a, b)) < most
    assert (result.stats.strassen_steps >= panels) == ("strassen" in options)


@pytest.mark.parametrize("panels", [1, 500])
def test_error_with_a_processors_bf16_instructions(monkeypatch, panels):
    with_processor(monkeypatch, bf16=4e11)
    a, b = normal((64, 8192), 1), normal((8192, 64), 2)
    assert (
        2.6e-3
        < relative_error(blockmm.matmul(a, b, precision="bf16", tile=(64, 8192 // panels, 64)), product(a, b))
        < 4e-3
    )


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_every_mode_is_exact_on_small_integers_with_odd_sides(device, monkeypatch, options, order):
    with_processor(monkeypatch)
    a, b = np.asarray(integers((45, 67), 1), order=order), np.asarray(integers((67, 35), 2), order=order)
    assert np.array_equal(blockmm.matmul(a, b, devices=device, tile=(43, 33, 35), **options), product(a, b))


@pytest.mark.parametrize("library", available_libraries())
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_every_cpu_library_in_every_layout(monkeypatch, library, dtype):
    with_processor(monkeypatch, library)
    for (rows, depth, columns), orders in itertools.product(
        [(33, 21, 17), (1, 9, 5), (5, 1, 1)], ("CC", "CF", "FC", "FF")
    ):
        a, b = (
            integers(shape, 1, dtype) + 1j * integers(shape, 2) for shape in ((rows, depth), (depth, columns))
        )
        a, b = (
            np.asarray(x if "complex" in dtype else x.real, dtype, order)
            for x, order in zip((a, b), orders, strict=True)
        )
        assert np.array_equal(blockmm.matmul(a, b, tile=(16, 10, 16)), product(a, b))


@pytest.mark.parametrize(
    "traits", [{"capability": (7, 5)}, {"capability": (6, 1)}, {"sums_halves_in_place": False}], ids=str
)
@pytest.mark.parametrize(("precision", "most"), [("tf32", 3.3e-4), ("bf16", 2.6e-3), ("fp16", 3.3e-4)])
def test_a_gpu_that_lacks_a_mode_rounds_the_operands(virtual, notices, traits, precision, most):
    (card,) = virtual([VirtualCard(**traits)], torch_cuda="12.6").cards
    a, b = normal((64, 512), 1), normal((512, 64), 2)
    assert most / 3 < relative_error(blockmm.matmul(a, b, precision=precision), product(a, b)) < most
    is_native = (card.capability, precision) in (((7, 5), "fp16"), ((8, 6), "tf32"))
    assert (f"no {precision} units" in notices()) != is_native


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_go_to_tensor_cores_as_they_are(virtual, dtype):
    cuda = virtual(1)
    a, b = normal((64, 512), 1, dtype), normal((512, 64), 2, dtype)
    result = blockmm.matmul(a, b)
    assert relative_error(result, product(a, b)) < 1e-6
    assert result.stats.bytes_uploaded == a.nbytes + b.nbytes
    assert "aten.addmm.dtype_out" in cuda.operations


@pytest.mark.parametrize("strassen", [0, 1])
def test_fp16_keeps_large_and_small_values(device, strassen):
    a, b = normal((40, 300), 1), normal((300, 50), 2)
    a[:10] *= 1e12
    a[10:20] *= 1e-12
    b[:, ::2] *= 1e9
    result = np.asarray(
        blockmm.matmul(a, b, devices=device, precision="fp16", strassen=strassen, tile=(40, 128, 32))
    )
    assert (np.abs(result - product(a, b)) / product(np.abs(a), np.abs(b))).max() < 2e-3


def test_a_lower_precision_on_float64_is_reported(notices):
    result = blockmm.matmul(normal((8, 8), 1, np.float64), normal((8, 8), 2, np.float64), precision="tf32")
    assert result.dtype == np.float32
    assert "instead of float64" in notices()


def test_full_stays_full_whatever_the_caller_has_switched_on():
    # In a process of its own, since torch's two sets of switches cannot be unmixed.
    code = """
import numpy as np, torch, blockmm
from virtual_cuda import AdversarialCuda, VirtualCard
matmul, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
a = np.full((256, 256), 1 + 2**-12, np.float32)
def check(state):
    before = state(), matmul.fp32_precision, cpu.fp32_precision, torch.get_num_threads()
    with AdversarialCuda([VirtualCard()]).installed():
        for devices in ("cpu", "0"):
            assert np.array_equal(blockmm.matmul(a, np.eye(256, dtype="f4"), devices=devices), a)
    assert (state(), matmul.fp32_precision, cpu.fp32_precision, torch.get_num_threads()) == before
torch.set_num_threads(1)
with torch.autocast("cpu"):
    check(lambda: torch.is_autocast_enabled("cpu"))
torch.backends.fp32_precision = "tf32"
check(lambda: torch.backends.fp32_precision)
torch.backends.fp32_precision = "none"
assert matmul.fp32_precision == "none"
matmul.allow_tf32 = True
check(lambda: matmul.allow_tf32)
torch.set_float32_matmul_precision("medium")
check(torch.get_float32_matmul_precision)
matmul.fp32_precision = "tf32"
matmul.allow_fp16_accumulation = True
check(lambda: matmul.allow_fp16_accumulation)
print("checked")
"""
    finished = run_python("-c", code)
    assert finished.stdout == "checked\n", finished.stderr


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("scaled", ["rows", "columns", "depth", "rows and depth", "rows a little"])
def test_strassen_on_badly_scaled_data(device, levels, scaled):
    a, b = normal((96, 512), 1), normal((512, 80), 2)
    if "rows" in scaled:
        a[:48] *= 0.3 if "little" in scaled else 1e-6
    if scaled == "columns":
        b[:, 40:] *= 1e7
    if "depth" in scaled:
        a[:, :256] *= 1e3
        b[:256] *= 1e-3
    result = blockmm.matmul(a, b, devices=device, strassen=levels, tile=(96, 512, 80))
    assert result.stats.strassen_steps == 1
    assert (np.abs(np.asarray(result) - product(a, b)) / product(np.abs(a), np.abs(b))).max() < 1e-5


@pytest.mark.parametrize(("scaled", "steps"), [("depth", 1), ("depth, beyond the range", 0), ("a row", 0)])
def test_strassen_keeps_its_digits_at_the_ends_of_the_range(device, scaled, steps):
    a, b = normal((32, 64), 1), normal((64, 32), 2)
    if scaled == "a row":
        a[3], b = a[3] * np.float32(1e-43), b * np.float32(1e14)
    else:
        high, low = (45, -45) if steps else (45, -110)
        a[:, ::2], a[:, 1::2] = np.ldexp(a[:, ::2], high), np.ldexp(a[:, 1::2], low)
        b[::2], b[1::2] = np.ldexp(b[::2], low), np.ldexp(b[1::2], high)
    result = blockmm.matmul(a, b, devices=device, strassen=1, tile=(32, 64, 32))
    assert result.stats.strassen_steps == steps
    assert (np.abs(np.asarray(result) - product(a, b)) / product(np.abs(a), np.abs(b))).max() < 1e-5


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_strassen_leaves_a_step_that_it_could_spoil_to_the_classical_product(device, bad):
    a, b = normal((64, 128), 1), normal((128, 64), 2)
    a[5, 100] = bad
    result = blockmm.matmul(a, b, devices=device, strassen=2, tile=(64, 64, 64))
    assert (result.stats.strassen_steps, result.stats.classical_steps) == (1, 1)
    assert relative_error(np.delete(result, 5, 0), np.delete(product(a, b), 5, 0)) < 5e-6


def test_the_plan_says_whether_strassen_should_pay():
    options = {"machine": "RTX3080", "strassen": 1}
    assert "should pay" in repr(blockmm.plan("30000x30000:float64", "30000x30000:float64", **options))
    assert "should not pay" in repr(blockmm.plan("30000x100", "100x30000", **options))


TYPES = ["bool", *(f"{kind}int{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64))]
TYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def test_every_pair_of_types(device):
    for first, second in itertools.product(TYPES, TYPES):
        a, b = np.abs(integers((9, 11), 1)).astype(first), np.abs(integers((11, 7), 2)).astype(second)
        result = blockmm.matmul(a, b, devices=device)
        wide = (np.float32 if "float16" in name else name for name in (first, second))
        assert result.dtype == (
            np.int64 if {a.dtype.kind, b.dtype.kind} <= {*"biu"} else np.result_type(*wide)
        )
        assert np.array_equal(result, product(a, b)), (first, second)


@pytest.mark.parametrize("int8_units", [{}, {"int8": 1e12}])
def test_nothing_wraps_or_saturates(device, monkeypatch, int8_units):
    if int8_units and "int8" not in calibration.calibrate(1).rates:
        pytest.skip("this processor has no exact int8 instructions")
    with_processor(monkeypatch, **int8_units)
    twos, tens = np.full((1000, 3), 2, np.int8), np.full((3, 1000), 10, np.float16)
    assert (np.asarray(blockmm.matmul(twos.T, twos, devices=device)) == 4000).all()
    assert (np.asarray(blockmm.matmul(tens, tens.T.copy(), devices=device)) == 100_000).all()
    lowest = np.full((2, 200_000), -128, np.int8)
    lowest[:, 0] = 1
    assert (np.asarray(blockmm.matmul(lowest, lowest.T.copy(), devices=device)) == 199_999 * 128**2 + 1).all()


@pytest.mark.parametrize(("dtype", "extreme"), [("int8", -128), ("uint8", 255), ("bool", 1)])
@pytest.mark.parametrize(
    ("capability", "unit", "sums"), [((8, 6), "int8", torch.int32), ((6, 1), "float32", torch.float32)]
)
def test_bytes_run_on_the_units_that_are_priced(virtual, dtype, extreme, capability, unit, sums):
    cuda, units = virtual([VirtualCard(capability=capability)], torch_cuda="12.6"), set()
    a = np.full((256, 2300), extreme, dtype)
    a[:, 0] = 1
    blockmm.matmul(a[:1], a[0])
    cuda.after_product = lambda card, out: units.add(out.dtype)
    result = blockmm.matmul(a, a.T.copy(), tile=(256, 2300, 256))
    assert (np.asarray(result) == 2299 * extreme**2 + 1).all()
    assert units == {sums}
    assert f"on {unit} units" in repr(result.plan)
    assert result.stats.bytes_uploaded == 2 * a.nbytes


@pytest.mark.parametrize("types", [*itertools.product(["int8", "uint8"], repeat=2)], ids=str)
def test_bytes_in_every_layout_with_ragged_pieces(device, monkeypatch, types):
    for traits in (CPU, CUDA):
        monkeypatch.setitem(vars(traits), "piece_side", 32)
    random = np.random.default_rng(0)
    shapes = [(33, 21, 70), (1, 9, 5), (5, 1, 3), (40, 7, 1), (2, 140_000, 2)]
    for (rows, depth, columns), orders in itertools.product(shapes, ("CF", "FC")):
        a, b = (
            np.asarray(random.integers(128 if depth > 99 else 0, 256, shape).astype(dtype), order=order)
            for shape, dtype, order in zip(((rows, depth), (depth, columns)), types, orders, strict=True)
        )
        result = blockmm.matmul(a, b, devices=device, tile=(rows, depth, columns))
        assert np.array_equal(result, product(a, b))


def test_integers_are_priced_by_the_fastest_exact_units():
    def plan(dtype, machine):
        return blockmm.plan(f"50000x50000:{dtype}", f"50000x50000:{dtype}", machine=machine)

    single, double = (
        plan(name, "RTX3080").estimate.stage_seconds["multiply"] for name in ("float32", "float64")
    )
    assert single / 8 < plan("int8", "RTX3080").estimate.stage_seconds["multiply"] < single / 4
    assert "on float32 units" in repr(plan("int8", "GTX1080Ti"))
    assert plan("int32", "RTX3080").estimate.stage_seconds["multiply"] > 0.95 * double


@settings(max_examples=40)
@given(a_bits=st.integers(1, 55), seed=st.integers(0, 99), depth=st.integers(1, 90), spare=st.integers(0, 30))
def test_integer_products_are_exact_up_to_int64(device, a_bits, seed, depth, spare):
    random, b_bits = np.random.default_rng(seed), max(0, 55 - a_bits - spare)
    a, b = (
        random.integers(-(2**a_bits), 2**a_bits, (5, depth)),
        random.integers(-(2**b_bits), 2**b_bits, (depth, 4)),
    )
    a, b = (x.astype(np.int32) if bits < 32 else x for x, bits in ((a, a_bits), (b, b_bits)))
    result = blockmm.matmul(a, b, devices=device, tile=(4, 50, 4))
    assert np.asarray(result).tolist() == (a.astype(object) @ b.astype(object)).tolist()


@pytest.mark.parametrize(
    ("value", "dtype", "depth", "options"),
    [
        (2**31 - 1, np.int32, 3, {}),
        (2**31 - 1, np.int32, 3, {"tile": (2, 1, 2)}),
        (2**25, np.int32, 20_000, {"devices": "cpu,cpu,cpu,cpu"}),
        (2**63, np.uint64, 1, {}),
        (2**30, np.int32, 2, {"alpha": 4}),
        (100, np.int8, 4, {"dtype": "int16"}),
        (100, np.float16, 7, {"dtype": "float16"}),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(value, dtype, depth, options):
    with pytest.raises(OverflowError, match="dtype"):
        blockmm.matmul(np.full((2, depth), value, dtype), np.full((depth, 2), value, dtype), **options)


def test_dtype_picks_the_arithmetic(device):
    a, b = normal((30, 2000), 1), normal((2000, 20), 2)
    assert relative_error(blockmm.matmul(a, b, devices=device, dtype=torch.float64), product(a, b)) < 1e-14
    assert blockmm.matmul(a, b, devices=device, dtype="float16").dtype == np.float16
    whole = integers((5, 5), dtype=np.int8)
    assert blockmm.matmul(whole, whole, devices=device, dtype="uint64", alpha=0).dtype == np.uint64
    assert np.array_equal(blockmm.matmul(whole, whole, devices=device, dtype="int16"), product(whole, whole))


def hard_data(kind):
    """Return operands of a kind whose rounding errors are unusual."""
    if kind == "deep":
        return np.full((3, 1_500_000), 0.1, np.float32), np.full((1_500_000, 2), 0.3, np.float32)
    a, b = normal((70, 3000), 1), normal((3000, 66), 2)
    if kind == "constant":
        a[...], b[...] = 0.1, 0.7
    elif kind == "cancelling":
        a[:, 1500:], b[1500:] = a[:, :1500], -b[:1500]
    elif kind == "cancelling constants":
        a[:, :1500], a[:, 1500:], b[:1500], b[1500:] = 0.3, 0.7, 0.7, -0.3
    elif kind == "tiny":
        a, b = a * np.float32(1e-24), b * np.float32(1e-20)
    elif kind == "subnormal":
        a, b = a * np.float32(1e-42), b * np.float32(1e30)
    elif kind == "huge":
        a, b = a * np.float32(1e20), b * np.float32(1e19)
    elif kind == "heavy tails":
        a, b = a**9, b**9
    elif kind == "sparse":
        a, b = a * (a > 3), b * (b > 3)
        a[::3] = 0
    elif kind == "not finite":
        a[::4, 7], b[9, ::3] = np.nan, np.inf
    return a, b


KINDS = [
    "constant",
    "cancelling",
    "cancelling constants",
    "tiny",
    "subnormal",
    "huge",
    "heavy tails",
    "sparse",
    "not finite",
]


@pytest.mark.parametrize("library", available_libraries())
def test_a_tiny_tiles_error_does_not_grow_with_all_of_k(monkeypatch, library):
    with_processor(monkeypatch, library)
    a, b = hard_data("deep")
    assert relative_error(blockmm.matmul(a, b, tile=(3, 4096, 2)), product(a, b)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", MODES, ids=str)
def test_neither_check_raises_a_false_alarm(kind, options):
    a, b = hard_data(kind)
    assert blockmm.matmul(a, b, tile=(40, 1024, 40), verify=True, **options).stats.tiles_computed


# Two columns allow only one level of Strassen. Asking for two would do the same with a wider tolerance.
@pytest.mark.parametrize("options", [mode for mode in MODES if mode["strassen"] < 2], ids=str)
def test_neither_check_raises_a_false_alarm_on_a_very_deep_product(options):
    a, b = hard_data("deep")
    assert blockmm.matmul(a, b, verify=True, **options).stats.tiles_computed


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_strassen_balances_band_by_band_with_odd_sides(monkeypatch, levels, is_scaled):
    monkeypatch.setitem(vars(CPU), "cached_entries", 40)
    a, b = integers((49, 37), 1), integers((37, 27), 2)
    if is_scaled:
        a[::3] *= 1024
    result = blockmm.matmul(a, b, strassen=levels, devices="cpu", tile=(49, 37, 27))
    assert result.stats.strassen_steps == 1
    assert np.array_equal(result, product(a, b))
