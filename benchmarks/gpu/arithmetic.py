"""Time Strassen, int8 and emulated float64 on a real GPU, beside the plain product and cuBLAS's emulation."""

import os
from functools import partial

import numpy as np

import blockmm
from benchmarks.gpu.forks import in_fork
from blockmm.devices.cards import find_cards

_SIDE = 8192
# The options of each mode, by type. The first of each type is the plain product.
_MODES = {
    "float64": [{}, {"strassen": 1}, {"strassen": 2}, {"precision": "fp64-emulated"}],
    "float32": [{}, {"strassen": 1}],
    "int8": [{}],
}


def _time_mode(side: int, dtype: str, options: dict, label: str = "") -> None:
    """Print one mode's measured and predicted rate, and its error.

    The product is a single step, so that the time spent multiplying is the kernel's own.
    """
    gpu = find_cards()[0].name
    random = np.random.default_rng(0)
    drawn_dtype = "f8" if dtype == "float64" else "f4"
    a, b = ((30 * random.standard_normal((side, side), drawn_dtype)).astype(dtype) for _ in range(2))
    blockmm.matmul(a[:256], b[:, :256], devices=gpu, **options)  # This loads the libraries' kernels.
    result = blockmm.matmul(a, b, devices=gpu, tile=(side, side, side), **options)
    expected = a[-4:].astype(np.longdouble) @ b[:, -64:].astype(np.longdouble)
    error = float(np.linalg.norm(result[-4:, -64:] - expected) / np.linalg.norm(expected))
    measured = 2 * side**3 / result.stats.devices[gpu]["multiply_seconds"] / 1e12
    predicted = 2 * side**3 / result.plan.estimate.stage_seconds["multiply"] / 1e12
    what = " ".join([dtype, *(f"{name}={value}" for name, value in options.items()), label])
    native = f"  {count} pieces went native" if (count := result.stats.native_pieces) else ""
    print(f"{what:<48}{measured:10.3g}{predicted:12.3g}{error:10.1e}{native}", flush=True)


def _time_our_modes(side: int) -> None:
    for dtype, modes in _MODES.items():
        for options in modes:
            _time_mode(side, dtype, options)


def _time_cublas_emulation(side: int) -> None:
    os.environ["CUBLAS_EMULATE_DOUBLE_PRECISION"] = "1"
    _time_mode(side, "float64", {}, "CUBLAS_EMULATE_DOUBLE_PRECISION=1")


def measure(shrink: int = 1) -> None:
    """Print the table. Each part has its own process, since cuBLAS reads its switch as it starts."""
    side = _SIDE // shrink
    title = f"TFLOP/s of the classical product, n = {side:,}"
    print(f"{title:<48}{'measured':>10}{'predicted':>12}{'error':>10}", flush=True)
    for part in (_time_our_modes, _time_cublas_emulation):
        in_fork(partial(part, side))
