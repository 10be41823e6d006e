"""Search 1,000,000 × 768 against itself on simulated GPUs, and set the time against a triangle's arithmetic.

There is no data, so each strip has as many candidates as random scores would give it. The host merges them
with its real code, on this machine's real cores.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.invented_scores import SearchedCuda
from benchmarks.simulations.job import Case, gpus_of, simulated, zeros
from virtual_cuda import PacedCuda
from virtual_cuda.hardware import H100

ROWS = 1_000_000
DEPTH = 768
K = 10
_TEN_GPUS = Case((ROWS, DEPTH, ROWS), "float32", on_disk=False)
MACHINES = {"ten RTX 3080s": _TEN_GPUS, "one H100": replace(_TEN_GPUS, gpus=1, hardware=H100)}
SEARCHES = {"topk": {"k": K}, "threshold": {"minimum": 1.0}}  # each function's options
# The threshold looks for near-duplicates, which one row in five has. This is their share of the entries.
_DUPLICATE_SHARE = 0.2 / ROWS


def simulate(case: Case, search: str, trace: Path | None = None) -> dict:
    """Run one of the `SEARCHES` on a case's machine, and return its times in seconds."""
    function = getattr(blockmm, search)
    if search == "topk":
        cuda = SearchedCuda(gpus_of(case), case.hardware, K)
    else:
        cuda = PacedCuda(gpus_of(case), case.hardware, _DUPLICATE_SHARE)
    with temporary_folder(Path()) as folder:
        x = blockmm.open_matrix(zeros(case, case.sides[:2], folder / "x.npy"))
        with simulated(cuda, folder):
            # One tiny tile for each GPU makes its context and runs its self-test.
            small = zeros(replace(case, on_disk=False), (16 * case.gpus, 16), Path())
            blockmm.matmul(small, small[:16], tile=(16, 16, 16), devices=case.devices)
            start = time.perf_counter()
            result = function(x, x.T, trace=trace, devices=case.devices, **SEARCHES[search])
            wall = time.perf_counter() - start
    # The scores are symmetric, so only one triangle needs computing.
    floor = ROWS * (ROWS + 1) * DEPTH / (case.gpus * case.hardware.product_rate("float32"))
    return {
        "floor": floor,
        "wall": wall,
        "candidates": cuda.describe_candidates(ROWS) if search == "topk" else None,
        "startup": cuda.started_at - start,
        "predicted": result.plan.seconds,
        "tiles": result.plan.describe_tiles(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", choices=MACHINES, action="append", help="default: both")
    parser.add_argument("--search", choices=SEARCHES, action="append", help="default: both")
    parser.add_argument("--from-file", action="store_true", help="default: from RAM")
    parser.add_argument("--trace", type=Path, help="write the last run's timeline here")
    arguments = parser.parse_args()
    # Imports are not timed, and much of torch is imported on first use.
    simulate(replace(_TEN_GPUS, sides=(400_000, DEPTH, 400_000), gpus=1), "topk")
    for machine in arguments.machine or MACHINES:
        for search in arguments.search or SEARCHES:
            found = simulate(replace(MACHINES[machine], on_disk=arguments.from_file), search, arguments.trace)
            floor, wall = found["floor"], found["wall"]
            print(f"SIMULATED {search} on {machine}")
            print(f"  {wall:.2f} s, {floor / wall:.2f} of the floor of {floor:.2f} s")
            print(f"  without {found['startup']:.2f} s of pinning: {floor / (wall - found['startup']):.2f}")
            if found["candidates"]:
                print(f"  {found['candidates']}")
            print(f"  predicted {found['predicted']:.2f} s: {found['tiles']}", flush=True)


if __name__ == "__main__":
    main()
