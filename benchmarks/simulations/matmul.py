"""Run `blockmm.matmul` at full size on simulated GPUs, and set its time against the hardware's floor."""

import argparse
import json
import math
import os
import tempfile
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np

import blockmm
from blockmm.util import system
from blockmm.util.dtypes import as_dtype, product_dtype
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import H100, Hardware

GB = 10**9


@dataclass(frozen=True)
class Case:
    sides: tuple[int, int, int]  # rows, depth, columns
    dtype: str
    target: float | None = None  # for floor / wall
    options: dict = field(default_factory=dict)
    # A run from files is a first call. One from RAM is a second, which has its contexts and trials.
    on_disk: bool = True
    cards: int = 10
    hardware: Hardware = field(default_factory=Hardware)
    is_uneven: bool = False
    baseline: str | None = None
    gain: float | None = None  # the target for its speed against that

    @property
    def unit(self) -> str:
        """Of the floor."""
        if self.dtype == "int8" or self.options.get("precision") == "fp64-emulated":
            return "int8"
        is_half = "float16" in self.dtype or self.options.get("precision") in ("bf16", "fp16")
        return "half" if is_half else "float64" if self.dtype == "float64" else "float32"


_REFERENCE = Case((70_711,) * 3, "float32", 0.90)
_FLOAT64 = Case((50_000,) * 3, "float64", 0.88)
_DEEP = Case((4096, 1_310_720, 4096), "float32", 0.85)
_SCALING = Case((24_576,) * 3, "float64", on_disk=False)
_BF16 = Case((70_711,) * 3, "bfloat16", 0.70, on_disk=False, cards=1, hardware=H100)
_ONE_CARD = Case((50_000,) * 3, "float32", on_disk=False, cards=1)
CASES = {
    "reference": _REFERENCE,
    "tight": replace(_REFERENCE, target=0.80, options={"host_memory": "8GB"}),
    "float64": _FLOAT64,
    "uneven": replace(_FLOAT64, target=0.85, is_uneven=True),
    "deep": _DEEP,
    "deep-no-disk": replace(_DEEP, target=0.75, on_disk=False),
    "scaling-one-card": replace(_SCALING, cards=1),
    "scaling": replace(_SCALING, baseline="scaling-one-card"),
    "bf16": _BF16,
    "bf16-from-float32": replace(_BF16, dtype="float32", options={"precision": "bf16"}),
    "float32-one-card": _ONE_CARD,
    "int8": replace(_ONE_CARD, dtype="int8", baseline="float32-one-card", gain=3),
    "float64-emulated": replace(
        _FLOAT64, target=20 / 27, options={"precision": "fp64-emulated"}, baseline="float64"
    ),
    "float64-strassen-1": replace(
        _FLOAT64, target=None, options={"strassen": 1}, baseline="float64", gain=1.1
    ),
    "float64-strassen-2": replace(
        _FLOAT64, target=None, options={"strassen": 2}, baseline="float64", gain=1.2
    ),
}


def cards_of(case: Case) -> list[VirtualCard]:
    hardware = case.hardware
    cards = [VirtualCard(hardware.card_bytes, hardware.model, hardware.capability) for _ in range(case.cards)]
    if case.is_uneven:
        cards[2].taken = cards[7].taken = 9 * GB
        cards[0].speed = cards[5].speed = 0.5
    return cards


def floor_seconds(case: Case, cards: list[VirtualCard]) -> float:
    """From the job and the machine alone: every byte moves once, and the cards' attainable rates add up."""
    rows, depth, columns = case.sides
    hardware, dtype = case.hardware, as_dtype(case.dtype)
    inputs, result = (rows + columns) * depth * dtype.itemsize, rows * columns * product_dtype(dtype).itemsize
    rate = sum(card.speed for card in cards) * hardware.product_rate(case.unit)
    if case.options.get("precision") == "fp64-emulated":
        rate /= 16  # a product for each modulus, and the guard's
    rate /= (7 / 8) ** case.options.get("strassen", 0)
    uploaded = (rows + columns) * depth * (2 if case.unit == "half" else dtype.itemsize)
    return max(
        2 * rows * depth * columns / rate,
        (uploaded + result) / hardware.all_links,
        max(uploaded, result) / (case.cards * hardware.link),
        (inputs + result) / (hardware.disk if case.on_disk else hardware.all_host_copies),
    )


def round_robin_bytes(case: Case) -> int:
    """What cuBLASXt's scheme uploads: equal square tiles of A, B and C, two of each on a card."""
    rows, depth, columns = case.sides
    item = as_dtype(case.dtype).itemsize
    side = math.isqrt(int(0.9 * case.hardware.card_bytes) // 6 // item)
    return (rows * math.ceil(columns / side) + columns * math.ceil(rows / side)) * depth * item


def zeros(case: Case, shape: tuple[int, int], path: Path) -> object:
    """A sparse file, or pages that are never written, so that neither takes any room."""
    if not case.on_disk:
        return system.allocate_matrix(shape, as_dtype(case.dtype))
    np.lib.format.open_memmap(path, "w+", case.dtype, shape)
    return path


def new_record(folder: Path) -> AbstractContextManager[object]:
    """So that nothing is known of a simulated machine, and nothing of it is taken for the real one."""
    return mock.patch.dict(os.environ, BLOCKMM_CACHE_DIR=str(folder))


def simulate(case: Case, trace: Path | None = None, parent: Path = Path()) -> dict:
    rows, depth, columns = case.sides
    options = {"devices": f"0-{case.cards - 1}", **case.options}
    with tempfile.TemporaryDirectory(prefix="blockmm-simulation-", dir=parent) as folder:
        a = zeros(case, (rows, depth), Path(folder, "a.npy"))
        b = zeros(case, (depth, columns), Path(folder, "b.npy"))
        out = Path(folder, "c.zarr") if case.on_disk else None
        with new_record(Path(folder)), PacedCuda(cards_of(case), case.hardware).installed() as cuda:
            if not case.on_disk:
                blockmm.matmul(a[: 16 * case.cards, :16], b[:16, :16], tile=(16, 16, 16), **options)
            start = time.perf_counter()
            result = blockmm.matmul(a, b, out, trace=trace, **options)
            wall = time.perf_counter() - start
        if result.shape != (rows, columns) or result.stats.bytes_written != result.plan.bytes_written:
            raise SystemExit("the simulated run did not write every entry once")
    return {
        "floor_seconds": (floor := floor_seconds(case, cards_of(case))),
        "wall_seconds": wall,
        "efficiency": floor / wall,
        "predicted_seconds": result.plan.seconds,
        "startup_seconds": cuda.started_at - start,
        "pinned_bytes": cuda.most_pinned,
        "odd_products": cuda.odd_products,
        "bytes_read": result.stats.bytes_read,
        "bytes_uploaded": cuda.bytes_uploaded,
        "round_robin_bytes_uploaded": round_robin_bytes(case),
        "plan": repr(result.plan),
    }


_COLUMNS = {
    "floor s": ("floor_seconds", 1),
    "wall s": ("wall_seconds", 1),
    "floor/wall": ("efficiency", 1),
    "predicted s": ("predicted_seconds", 1),
    "start-up s": ("startup_seconds", 1),
    "pinned GB": ("pinned_bytes", GB),
    "read GB": ("bytes_read", GB),
    "uploaded GB": ("bytes_uploaded", GB),
    "round-robin GB": ("round_robin_bytes_uploaded", GB),
}


def _row(name: str, found: dict) -> str:
    case = CASES[name]
    cells = [f"{found[key] / unit:{len(title)}.3g}" for title, (key, unit) in _COLUMNS.items()]
    if case.target:
        cells.append(f"target {case.target:.2f}, {'met' if found['efficiency'] >= case.target else 'MISSED'}")
    if case.baseline:
        cells.append(f"{found['speedup']:.2f}× {case.baseline}")
    if case.gain:
        cells.append(f"target {case.gain:.2f}×, {'met' if found['speedup'] >= case.gain else 'MISSED'}")
    return "  ".join([f"{name:<18}", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="may be repeated; default: all")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plans", action="store_true", help="show each case's plan")
    parser.add_argument("--trace", type=Path, help="write the last case's timeline here")
    arguments = parser.parse_args()
    asked = set(arguments.case or CASES)
    names = [name for name in CASES if name in asked | {CASES[other].baseline for other in asked}]

    # Imports are not timed, and zarr and much of torch are imported on first use.
    simulate(Case((512,) * 3, "float64", options={"strassen": 1}, cards=1))
    results = {}
    if not arguments.json:
        print("  ".join([f"{'SIMULATED':<18}", *_COLUMNS]))
    for name in names:
        found = results[name] = simulate(CASES[name], arguments.trace)
        if baseline := CASES[name].baseline:
            found["speedup"] = results[baseline]["wall_seconds"] / found["wall_seconds"]
        if not arguments.json:
            print(_row(name, found) + (f"\n{found['plan']}\n" if arguments.plans else ""), flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))
