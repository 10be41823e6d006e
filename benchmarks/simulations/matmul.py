"""Run `blockmm.matmul` at full size on simulated GPUs, and set its time against the hardware's floor."""

import argparse
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.job import GB, Case, floor_seconds, gpus_of, simulated, zeros
from blockmm.util.dtypes import as_dtype
from virtual_cuda import PacedCuda
from virtual_cuda.hardware import H100

_REFERENCE = Case((70_711,) * 3, "float32", 0.90)
_FLOAT64 = Case((50_000,) * 3, "float64", 0.88)
_DEEP = Case((4096, 1_310_720, 4096), "float32", 0.85)
_SCALING = Case((24_576,) * 3, "float64", on_disk=False)
_BF16 = Case((70_711,) * 3, "bfloat16", 0.70, on_disk=False, gpus=1, hardware=H100)
_ONE_GPU = Case((50_000,) * 3, "float32", on_disk=False, gpus=1)
CASES = {
    "reference": _REFERENCE,
    "tight": replace(_REFERENCE, target=0.80, options={"host_memory": "8GB"}),
    "float64": _FLOAT64,
    "uneven": replace(_FLOAT64, target=0.85, is_uneven=True),
    "deep": _DEEP,
    "deep-no-disk": replace(_DEEP, target=0.75, on_disk=False),
    "scaling-one-card": replace(_SCALING, gpus=1),
    "scaling": replace(_SCALING, baseline="scaling-one-card"),
    "bf16": _BF16,
    "bf16-from-float32": replace(_BF16, dtype="float32", options={"precision": "bf16"}),
    "float32-one-card": _ONE_GPU,
    "int8": replace(_ONE_GPU, dtype="int8", baseline="float32-one-card", target_speedup=3),
    "float64-emulated": replace(
        _FLOAT64, target=20 / 27, options={"precision": "fp64-emulated"}, baseline="float64"
    ),
    "float64-strassen-1": replace(
        _FLOAT64, target=None, options={"strassen": 1}, baseline="float64", target_speedup=1.1
    ),
    "float64-strassen-2": replace(
        _FLOAT64, target=None, options={"strassen": 2}, baseline="float64", target_speedup=1.2
    ),
}


def round_robin_bytes(case: Case) -> int:
    """Return what cuBLASXt's scheme would upload: equal square tiles of A, B and C, two of each on a GPU."""
    rows, depth, columns = case.sides
    item_bytes = as_dtype(case.dtype).itemsize
    side = math.isqrt(int(0.9 * case.hardware.card_bytes) // 6 // item_bytes)
    return (rows * math.ceil(columns / side) + columns * math.ceil(rows / side)) * depth * item_bytes


def simulate(case: Case, trace: Path | None = None, parent: Path = Path()) -> dict:
    """Run a case, with its sparse files in a new folder within `parent`, and return its figures."""
    rows, depth, columns = case.sides
    options = {"devices": case.devices, **case.options}
    with temporary_folder(parent) as folder:
        a = zeros(case, (rows, depth), folder / "a.npy")
        b = zeros(case, (depth, columns), folder / "b.npy")
        out = folder / "c.zarr" if case.on_disk else None
        with simulated(PacedCuda(gpus_of(case), case.hardware), folder) as cuda:
            if not case.on_disk:
                # One tiny tile for each GPU makes its context and runs its self-test.
                blockmm.matmul(a[: 16 * case.gpus, :16], b[:16, :16], tile=(16, 16, 16), **options)
            start = time.perf_counter()
            result = blockmm.matmul(a, b, out, trace=trace, **options)
            wall = time.perf_counter() - start
        if result.shape != (rows, columns) or result.stats.bytes_written != result.plan.bytes_written:
            raise SystemExit("the simulated run did not write every entry once")
    floor = floor_seconds(case, gpus_of(case))
    return {
        "floor_seconds": floor,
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


# Each column's title, with its key among the figures and its unit.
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
    """Return a case's line in the table, with a verdict on each of its targets."""
    case = CASES[name]
    cells = [f"{found[key] / unit:{len(title)}.3g}" for title, (key, unit) in _COLUMNS.items()]
    if case.target:
        cells.append(f"target {case.target:.2f}, {'met' if found['efficiency'] >= case.target else 'MISSED'}")
    if case.baseline:
        cells.append(f"{found['speedup']:.2f}× {case.baseline}")
    if case.target_speedup:
        verdict = "met" if found["speedup"] >= case.target_speedup else "MISSED"
        cells.append(f"target {case.target_speedup:.2f}×, {verdict}")
    return "  ".join([f"{name:<18}", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulations", description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="may be repeated; default: all")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plans", action="store_true", help="show each case's plan")
    parser.add_argument("--trace", type=Path, help="write the last case's timeline here")
    arguments = parser.parse_args()
    asked = set(arguments.case or CASES)
    baselines = {CASES[name].baseline for name in asked}
    names = [name for name in CASES if name in asked | baselines]

    # Imports are not timed, and zarr and much of torch are imported on first use.
    simulate(Case((512,) * 3, "float64", options={"strassen": 1}, gpus=1))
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
