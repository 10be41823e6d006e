"""Multiply the Gaussian kernel of 1,000,000 × 768 by 16 columns on ten simulated GPUs.

Every elementwise pass over the kernel is charged to the GPUs. The floor is the arithmetic alone: one triangle
of inner products, and the thin product. The host adds up the shares with its real code, on real cores.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.job import Case, gpus_of, simulated, zeros
from virtual_cuda import PacedCuda

WIDTH = 16
_TEN_GPUS = Case((1_000_000, 768, 1_000_000), "float32", on_disk=False)


def simulate(case: Case, trace: Path | None = None) -> dict:
    """Run the job on a case's machine, and return its times in seconds."""
    rows, depth, _ = case.sides
    with temporary_folder(Path()) as folder:
        x = blockmm.open_matrix(zeros(case, (rows, depth), folder / "x.npy"))
        weights = zeros(replace(case, on_disk=False), (rows, WIDTH), Path())
        kernel = x.pairwise().map(lambda d: np.exp(-d * d / depth))
        with simulated(PacedCuda(gpus_of(case), case.hardware), folder) as cuda:
            # One tiny tile for each GPU makes its context and runs its self-test.
            small = zeros(replace(case, on_disk=False), (16 * case.gpus, 16), Path())
            blockmm.matmul(small, small[:16], tile=(16, 16, 16), devices=case.devices)
            start = time.perf_counter()
            cpu_start = time.process_time()
            result = blockmm.matmul(kernel, weights, trace=trace, devices=case.devices)
            wall = time.perf_counter() - start
    operations = rows * (rows + 1) * depth + 2 * rows * rows * WIDTH
    return {
        "floor": operations / (case.gpus * case.hardware.product_rate("float32")),
        "wall": wall,
        "host": time.process_time() - cpu_start,
        "startup": cuda.started_at - start,
        "plan": result.plan,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-file", action="store_true", help="default: from RAM")
    parser.add_argument("--trace", type=Path, help="write the timeline here")
    arguments = parser.parse_args()
    # Imports are not timed, and much of torch is imported on first use.
    simulate(replace(_TEN_GPUS, sides=(20_000, 768, 20_000), gpus=1))
    found = simulate(replace(_TEN_GPUS, on_disk=arguments.from_file), arguments.trace)
    floor, wall = found["floor"], found["wall"]
    print("SIMULATED Gaussian kernel on ten RTX 3080s")
    print(f"  {wall:.2f} s, {floor / wall:.2f} of the floor of {floor:.2f} s")
    print(f"  without {found['startup']:.2f} s of pinning: {floor / (wall - found['startup']):.2f}")
    print(f"  the host, with the simulator, took {found['host']:.1f} core-seconds")
    print(f"  predicted {found['plan'].seconds:.2f} s: {found['plan'].describe_tiles()}")


if __name__ == "__main__":
    main()
