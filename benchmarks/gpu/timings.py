"""Time on real GPUs what the planner assumes, and whole products from RAM beside its predictions."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import blockmm
from benchmarks.comparisons.gpu_ceilings import seconds_on_gpu
from blockmm.devices.cards import Card, find_cards
from blockmm.kernels.cutting import Call, with_aligned_rows
from blockmm.planning.gpus import CONTEXT_SECONDS
from blockmm.planning.machine import CUDA
from blockmm.util import host, system
from blockmm.util.dtypes import bfloat16

_BUFFER_BYTES = 256 << 20


def _show(what: str, measured: float, assumed: float | None, unit: str) -> None:
    """Print a line of the table, with the planner's figure beside the measured one if it has one."""
    beside = "" if assumed is None else f"{assumed:12.3g}"
    print(f"{what + ', ' + unit:<58}{measured:10.3g}{beside}", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time_contexts(gpus: list[Card]) -> None:
    for gpu in gpus:
        seconds = _seconds(partial(torch.empty, 1, device=gpu.name))
        _show(f"context on {gpu.name}", seconds, CONTEXT_SECONDS, "s")


def _time_transfers(gpu: Card, nbytes: int) -> None:
    """Time the pinning of host memory, before and after its pages are touched, and copies each way."""
    cudart = torch.cuda.cudart()
    untouched = torch.from_numpy(system.allocate(nbytes))
    touched = torch.from_numpy(system.allocate(nbytes)).zero_()
    for state, memory in (("untouched", untouched), ("touched", touched)):
        seconds = _seconds(partial(cudart.cudaHostRegister, memory.data_ptr(), nbytes, 1))
        _show(f"pinning {state} pages", nbytes / seconds / 1e9, None, "GB/s")
    on_gpu = torch.empty(nbytes, dtype=torch.uint8, device=gpu.name)
    for direction, into, source in (("upload", on_gpu, touched), ("download", touched, on_gpu)):
        seconds = seconds_on_gpu(partial(into.copy_, source, non_blocking=True))
        _show(direction, nbytes / seconds / 1e9, gpu.link_rate / 1e9, "GB/s")
    for memory in (untouched, touched):
        cudart.cudaHostUnregister(memory.data_ptr())


def _time_library_product(gpu: Card, unit: str, dtype: torch.dtype, side: int, pitch: int) -> None:
    """Time one square product by cuBLAS, of matrices whose rows are `pitch` entries apart."""
    sum_dtype = torch.promote_types(dtype, torch.float32)
    a = torch.ones(side, pitch, dtype=dtype, device=gpu.name)[:, :side]
    out = torch.zeros(side, pitch, dtype=sum_dtype, device=gpu.name)[:, :side]
    widening = {"out_dtype": torch.float32} if unit == "bf16" else {}
    rate = 2 * side**3 / seconds_on_gpu(partial(torch.addmm, out, a, a, out=out, **widening))
    _show(f"{unit} product, side {side:,}, pitch {pitch:,}", rate / 1e12, gpu.rates[unit] / 1e12, "TFLOP/s")


def _time_the_hardware(shrink: int) -> None:
    """Time what the planner has rates for: contexts on every GPU, and copies and products on the first."""
    gpus = [gpu for gpu in find_cards() if gpu.is_usable]
    _time_contexts(gpus)
    gpu = gpus[0]
    torch.cuda.set_device(gpu.name)
    _time_transfers(gpu, _BUFFER_BYTES // shrink)
    side = 8192 // shrink
    _time_library_product(gpu, "float32", torch.float32, side, side)
    _time_library_product(gpu, "float64", torch.float64, side // 2, side // 2)
    if "bf16" in gpu.rates:
        # Rows that are whole 16 bytes, rows that only start on such a boundary, and rows that do neither.
        for length, pitch in ((side, side), (side - 1, side), (side - 1, side - 1)):
            _time_library_product(gpu, "bf16", torch.bfloat16, length, pitch)
        _time_cut_product(gpu, side - 1, side)


def _time_cut_product(gpu: Card, side: int, pitch: int) -> None:
    """Time a bf16 product with ragged rows as blockmm makes it, with its edges in calls of their own."""
    a = torch.ones(side, pitch, dtype=torch.bfloat16, device=gpu.name)[:, :side]
    out = torch.zeros(side, pitch, device=gpu.name)[:, :side]

    def multiply() -> None:
        for call in with_aligned_rows(Call(out, a, a, True), CUDA.pitch):
            torch.addmm(call.out, call.a, call.b, out_dtype=torch.float32, out=call.out)

    rate = 2 * side**3 / seconds_on_gpu(multiply)
    _show(f"bf16 product, side {side:,}, edges cut off", rate / 1e12, gpu.rates["bf16"] / 1e12, "TFLOP/s")


def _time_products(shrink: int) -> None:
    """Time and check blockmm's functions on the first GPU, with small integers as the entries."""

    def random(rows: int, columns: int, dtype: object) -> np.ndarray:
        return np.random.default_rng(rows).integers(-99, 100, (rows, columns), np.int8).astype(dtype)

    def timed(what: str, function: Callable[..., object], *operands: np.ndarray, **options: object) -> object:
        result = function(*operands, devices=find_cards()[0].name, **options)
        _show(what, result.stats.seconds, result.plan.seconds, "s")
        return result

    timed("a first call, with its self-tests", blockmm.matmul, *[random(64, 64, np.float32)] * 2)
    side = 16_384 // shrink + 1
    for dtype in ("float32", bfloat16(), "int8"):
        a = random(side, side, dtype)
        found = timed(f"matmul, {np.dtype(dtype)}, n = {side:,}", blockmm.matmul, a, a).array[-1, -9:]
        np.testing.assert_allclose(found, a[-1].astype(float) @ a[:, -9:].astype(float), atol=0.01 * side)

    # The tile has over 2³¹ entries, and its last row lies beyond every 32-bit offset.
    side = 47_000 // shrink
    if min(find_cards()[0].free_memory, host.usable_memory()) > 2 * 4 * side**2:
        a = random(side, 64, np.float32)
        rows = np.linspace(0, side - 1, 50).astype(int)
        what = f"matmul, one tile of {side:,} × {side:,}"
        found = timed(what, blockmm.matmul, a, a.T.copy(), tile=(side, 64, side)).array[rows]
        np.testing.assert_array_equal(found, a[rows] @ a.T)

    rows = 100_000 // shrink
    depth = 768
    x = random(rows, depth, np.float32)
    top = timed(f"topk, {rows:,} × {depth} against itself", blockmm.topk, x, x.T, k=10)
    np.testing.assert_array_equal(top.indices[:, 0], np.arange(rows))
    # The entries have a variance of 3,300. Only a row times itself reaches half of `depth` times that.
    over = timed("threshold, the same", blockmm.threshold, x, x.T, minimum=0.5 * 3300 * depth)
    np.testing.assert_array_equal(over.columns, np.arange(rows))


def measure(shrink: int = 1) -> None:
    """Print the table. Every size is divided by `shrink`."""
    print(f"{'':<58}{'measured':>10}{'predicted':>12}")
    _time_the_hardware(shrink)
    _time_products(shrink)
