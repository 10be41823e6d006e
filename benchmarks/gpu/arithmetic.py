"""On a real card: Strassen, int8 and emulated float64, beside the plain product and cuBLAS's emulation."""

import os
from functools import partial

import numpy as np

import blockmm
from benchmarks.gpu.forks import in_fork
from blockmm.devices.cards import find_cards

_SIDE = 8192
# By type; the first of each is the baseline.
_MODES = {
    "float64": [{}, {"strassen": 1}, {"strassen": 2}, {"precision": "fp64-emulated"}],
    "float32": [{}, {"strassen": 1}],
    "int8": [{}],
}


def _time(side: int, dtype: str, options: dict, label: str = "") -> None:
    """One step, so that the time of multiplying is the kernel's own."""
    random, card = np.random.default_rng(0), find_cards()[0].name
    a, b = (
        (30 * random.standard_normal((side, side), "f8" if dtype == "float64" else "f4")).astype(dtype)
        for _ in "ab"
    )
    blockmm.matmul(a[:256], b[:, :256], devices=card, **options)
    result = blockmm.matmul(a, b, devices=card, tile=(side, side, side), **options)
    expected = a[-4:].astype(np.longdouble) @ b[:, -64:].astype(np.longdouble)
    error = float(np.linalg.norm(result[-4:, -64:] - expected) / np.linalg.norm(expected))
    times = result.stats.devices[card]["multiply_seconds"], result.plan.estimate.stage_seconds["multiply"]
    measured, predicted = (2 * side**3 / seconds / 1e12 for seconds in times)
    what = " ".join([dtype, *(f"{name}={value}" for name, value in options.items()), label])
    native = f"  {count} pieces went native" if (count := result.stats.native_pieces) else ""
    print(f"{what:<48}{measured:10.3g}{predicted:12.3g}{error:10.1e}{native}", flush=True)


def _ours(side: int) -> None:
    for dtype, modes in _MODES.items():
        for options in modes:
            _time(side, dtype, options)


def _with_cublas_emulation(side: int) -> None:
    os.environ["CUBLAS_EMULATE_DOUBLE_PRECISION"] = "1"
    _time(side, "float64", {}, "CUBLAS_EMULATE_DOUBLE_PRECISION=1")


def measure(shrink: int = 1) -> None:
    """In processes of their own, since cuBLAS reads its switch as it starts."""
    side = _SIDE // shrink
    title = f"TFLOP/s of the classical product, n = {side:,}"
    print(f"{title:<48}{'measured':>10}{'predicted':>12}{'error':>10}", flush=True)
    for part in (_ours, _with_cublas_emulation):
        in_fork(partial(part, side))
