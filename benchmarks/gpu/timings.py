"""Time on real cards what the planner assumes, and whole products from RAM beside its predictions."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import blockmm
from benchmarks.comparisons.gpu_ceilings import seconds_on_card
from blockmm.devices.cards import find_cards
from blockmm.planning.machine import CONTEXT_SECONDS
from blockmm.util import host, system
from blockmm.util.dtypes import bfloat16

_BUFFER_BYTES = 256 << 20


def _show(what: str, measured: float, assumed: float | None, unit: str) -> None:
    beside = "" if assumed is None else f"{assumed:12.3g}"
    print(f"{what + ', ' + unit:<58}{measured:10.3g}{beside}", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time_the_hardware(shrink: int) -> None:
    cards = [card for card in find_cards() if card.is_usable]
    first, cudart = cards[0], torch.cuda.cudart()
    for card in cards:
        _show(
            f"context on {card.name}",
            _seconds(partial(torch.empty, 1, device=card.name)),
            CONTEXT_SECONDS,
            "s",
        )
    torch.cuda.set_device(first.name)

    untouched, touched = (torch.from_numpy(system.allocate(_BUFFER_BYTES // shrink)) for _ in range(2))
    nbytes = touched.zero_().nbytes
    for state, memory in (("untouched", untouched), ("touched", touched)):
        seconds = _seconds(partial(cudart.cudaHostRegister, memory.data_ptr(), nbytes, 1))
        _show(f"pinning {state} pages", nbytes / seconds / 1e9, None, "GB/s")
    on_card = torch.empty(nbytes, dtype=torch.uint8, device=first.name)
    for way, (into, source) in {"upload": (on_card, touched), "download": (touched, on_card)}.items():
        seconds = seconds_on_card(partial(into.copy_, source, non_blocking=True))
        _show(way, nbytes / seconds / 1e9, first.link_rate / 1e9, "GB/s")
    for memory in (untouched, touched):
        cudart.cudaHostUnregister(memory.data_ptr())

    side = 8192 // shrink
    products = [("float32", torch.float32, side, side), ("float64", torch.float64, side // 2, side // 2)]
    if "bf16" in first.rates:
        products += [("bf16", torch.bfloat16, side - 1, pitch) for pitch in (side, side - 1)]
    for unit, dtype, length, pitch in products:
        a = torch.ones(length, pitch, dtype=dtype, device=first.name)[:, :length]
        out = torch.zeros(length, pitch, dtype=torch.promote_types(dtype, torch.float32), device=first.name)
        out, widening = out[:, :length], {"out_dtype": torch.float32} if unit == "bf16" else {}
        seconds = seconds_on_card(partial(torch.addmm, out, a, a, out=out, **widening))
        rate = 2 * length**3 / seconds
        _show(
            f"{unit} product, side {length:,}, pitch {pitch:,}",
            rate / 1e12,
            first.rates[unit] / 1e12,
            "TFLOP/s",
        )


def _time_products(shrink: int) -> None:
    def random(rows: int, columns: int, dtype: object) -> np.ndarray:
        return np.random.default_rng(rows).integers(-99, 100, (rows, columns), np.int8).astype(dtype)

    def timed(what: str, function: Callable[..., object], *operands: np.ndarray, **options: object) -> object:
        result = function(*operands, devices=find_cards()[0].name, **options)
        _show(what, result.stats.seconds, result.plan.seconds, "s")
        return result

    timed("a first call, with its trials", blockmm.matmul, *[random(64, 64, np.float32)] * 2)
    for dtype, full_side in (("float32", 16_384), (bfloat16(), 16_384), ("int8", 16_384)):
        side = full_side // shrink + 1
        a = random(side, side, dtype)
        found = timed(f"matmul, {np.dtype(dtype)}, n = {side:,}", blockmm.matmul, a, a).array[-1, -9:]
        np.testing.assert_allclose(found, a[-1].astype(float) @ a[:, -9:].astype(float), atol=0.01 * side)

    # The tile has over 2³¹ entries, and its last row lies beyond every 32-bit offset.
    side = 47_000 // shrink
    if min(find_cards()[0].free_memory, host.usable_memory()) > 2 * 4 * side**2:
        a, rows = random(side, 64, np.float32), np.linspace(0, side - 1, 50).astype(int)
        what, tile = f"matmul, one tile of {side:,} × {side:,}", (side, 64, side)
        found = timed(what, blockmm.matmul, a, a.T.copy(), tile=tile).array[rows]
        np.testing.assert_array_equal(found, a[rows] @ a.T)

    rows = 100_000 // shrink
    x, depth = random(rows, 768, np.float32), 768
    top = timed(f"topk, {rows:,} × {depth} against itself", blockmm.topk, x, x.T, k=10)
    np.testing.assert_array_equal(top.indices[:, 0], np.arange(rows))
    # Only a row's product with itself reaches half of the variance of its entries, times their number.
    over = timed("threshold, the same", blockmm.threshold, x, x.T, minimum=0.5 * 3300 * depth)
    np.testing.assert_array_equal(over.columns, np.arange(rows))


def measure(shrink: int = 1) -> None:
    print(f"{'':<58}{'measured':>10}{'predicted':>12}")
    _time_the_hardware(shrink)
    _time_products(shrink)
