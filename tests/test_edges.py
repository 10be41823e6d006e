"""Numbers at the edges of their types, stated budgets, and calls that could hang or fail rawly."""

import json
import multiprocessing
import os
import re
import sys
import threading
from pathlib import Path

import dask.array
import numpy as np
import pytest
import zarr

import blockmm
from blockmm.errors import RangeError, RefusalError
from tests.support.helpers import integers, normal, product, run_python, saved, saved_pair, snapshot


def test_float16_with_a_row_of_zeros_in_fp16(device):
    a = integers((8, 8), dtype=np.float16)
    a[3] = 0
    assert np.array_equal(blockmm.matmul(a, a, precision="fp16", devices=device), product(a, a))


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"precision": "bf16"}, {"dtype": "float32"}])
def test_float64_beyond_float32s_range_is_an_error_and_no_nan(options):
    with pytest.raises(RangeError, match="beyond the range of float32"):
        blockmm.matmul(np.full((4, 4), 1e50), np.full((4, 4), 1e-50), **options)


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1e-170), ("f8", 1e160), ("f4", 1e-30), ("f4", 1e30)])
def test_norms_neither_overflow_nor_vanish(metric, dtype, scale):
    x = normal((4, 50), dtype=dtype)
    found = blockmm.matmul(x * x.dtype.type(scale), x.T.copy(), metric=metric, verify=True)
    np.testing.assert_allclose(np.diag(found), 1, rtol=1e-5)


@pytest.mark.parametrize("options", [{"dtype": "float64"}, {"b": normal((30, 64), 1, np.float64).T}])
def test_a_float64_result_with_a_metric_has_float64s_accuracy(options):
    arguments = {"a": normal((20, 64)), "b": normal((64, 30), 1)} | options
    a, b = (arguments[name].astype(np.float64) for name in "ab")
    expected = a @ b / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    result = blockmm.matmul(**arguments, metric="cosine")
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-14)
    assert blockmm.verify(arguments["a"], arguments["b"], result).sensitivity < 1e-10


@pytest.mark.parametrize(
    ("dtype", "minimum", "count"),
    [("f4", 5e-324, 4), ("f4", 1 + 1e-12, 0), ("f4", 1e300, 0), ("f4", -1e300, 16), ("i4", 0.5, 4)],
)
def test_minimum_is_not_rounded(dtype, minimum, count):
    x = np.eye(4, dtype=dtype)
    assert len(blockmm.threshold(x, x.copy(), minimum=minimum, verify=True).values) == count


def test_uint64_does_not_pass_through_float64():
    a, b, addend = (np.array([[value]], np.uint64) for value in (2**30 + 1, 2**30 + 3, 2))
    found = blockmm.matmul(a, b, dtype="uint64", addend=addend).array
    assert int(found[0, 0]) == (2**30 + 1) * (2**30 + 3) + 2


def test_what_is_stored_is_plain_whatever_the_settings_and_aliases():
    expected = saved_pair(12, 12, 12)
    with zarr.config.set({"array.order": "F"}):
        blockmm.matmul("a.npy", "b.npy", "c.zarr", zarr_format=2)
    assert np.array_equal(zarr.load("c.zarr"), expected)
    ones = np.ones((2, 2), np.int64)
    assert np.array_equal(blockmm.matmul(ones, ones, "long.zarr", dtype=np.longlong), 2 * ones)
    blockmm.threshold("a.npy", "b.npy", "t.zarr", minimum=-np.inf)
    json.loads(Path("t.zarr/zarr.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("out", [None, "c.zarr"])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (blockmm.matmul, {}),
        (blockmm.matmul, {"metric": "cosine", "tile": (300, 64, 300)}),
        (blockmm.topk, {"k": 200}),
        (blockmm.threshold, {"minimum": 1e9, "tile": (300, 64, 300)}),
    ],
)
def test_the_least_that_works_does_work(function, options, out, verify):
    saved_pair(300, 64, 300)
    before, arguments = snapshot(), {"a": "a.npy", "b": "b.npy", "out": out, "verify": verify, **options}
    with pytest.raises(RefusalError, match="the least that works") as refusal:
        function(**arguments, host_memory="4kB")
    assert snapshot() == before
    least = re.search(r"the least that works is ([\d.]+ \w+)", str(refusal.value))[1]
    # Tiles that small are slow, and the budget is judged before the first of them.
    assert blockmm.plan(**arguments, host_memory=least).host_bytes
    if "tile" in options or verify:
        assert function(**arguments, host_memory=least).stats.tiles_computed


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_default_budget_respects_a_limit_on_address_space():
    script = """
import resource, numpy as np, psutil, blockmm
blockmm.matmul(np.eye(4), np.eye(4), "warm.zarr", devices="cpu")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 500_000_000,) * 2)
np.lib.format.open_memmap("a.npy", "w+", "f4", (400, 200_000))
np.lib.format.open_memmap("b.npy", "w+", "f4", (200_000, 400))
print(blockmm.matmul("a.npy", "b.npy", "c.zarr", devices="cpu").plan.host_bytes)
"""
    finished = run_python("-c", script)
    assert finished.returncode == 0, finished.stderr
    assert int(finished.stdout) < 300e6


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_forked_during_a_run_can_multiply():
    a, children = integers((8, 8)), []

    def multiply():
        os._exit(0 if np.array_equal(blockmm.matmul(a, a, devices="cpu"), a @ a) else 1)

    inside, forked = threading.Event(), threading.Event()

    class Slow:
        shape, dtype = a.shape, a.dtype

        def __getitem__(self, key):
            if a[key].size > 1:
                inside.set(), forked.wait()
            return a[key]

    run = threading.Thread(target=blockmm.matmul, args=(Slow(), a))
    run.start(), inside.wait()
    children.append(multiprocessing.get_context("fork").Process(target=multiply))
    children[0].start(), forked.set(), run.join(), children[0].join(30), children[0].kill()
    assert children[0].exitcode == 0


def test_an_operand_or_a_callback_may_call_blockmm():
    a = integers((8, 8))
    lazy = dask.array.from_array(a, 4).map_blocks(
        lambda x: blockmm.matmul(x, np.eye(4)).array, meta=np.eye(0)
    )
    assert np.array_equal(blockmm.matmul(lazy, a, progress=lambda _: blockmm.matmul(a, a)), a @ a)


EYE = np.eye(4, dtype=np.float32)
BAD_CALLS = {
    "a loop of links": lambda: os.symlink("loop", "loop") or blockmm.matmul(EYE, EYE, "loop"),
    "a long name": lambda: blockmm.matmul(EYE, EYE, "n" * 250 + ".npy"),
    "an unknown user": lambda: blockmm.matmul(EYE, EYE, "~no-such-user/c.zarr"),
    "an unknown user's input": lambda: blockmm.matmul("~no-such-user/a.npy", EYE),
    "a trace that is no path": lambda: blockmm.matmul(EYE, EYE, trace=3),
    "a huge alpha": lambda: blockmm.matmul(EYE, EYE, alpha=10**400),
    "no axis": lambda: blockmm.open_matrix(EYE).standardize(None),
    "text as missing": lambda: blockmm.open_matrix(EYE).standardize(missing="NA"),
    "text as mean": lambda: blockmm.open_matrix(EYE).standardize(mean="x"),
    "too many rows": lambda: blockmm.plan(f"{10**19}x4", "4x4"),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_argument_is_a_refusal(call):
    with pytest.raises(RefusalError):
        call()


@pytest.mark.parametrize("option", ["upper", "absolute", "exclude_self"])
def test_an_option_that_does_not_apply_gets_a_notice(option, notices):
    blockmm.plan(saved("a", EYE), "a.npy", **{option: True})
    assert f"{option} does not apply" in notices()


@pytest.mark.parametrize("writeable", [True, False])
def test_a_reversed_axis_of_length_one_is_multiplied(writeable):
    column = np.arange(3.0)[:, None][:, ::-1]
    column.flags.writeable = writeable
    with blockmm.operator(np.eye(3), devices="cpu") as identity:
        assert np.array_equal(identity @ column, column)
    assert np.array_equal(blockmm.matmul(np.eye(3), column, devices="cpu"), column)
