"""Time an operator's passes over a 20 GB file on ten simulated GPUs, against one read of that file.

The file fits in the GPUs' memory together, so every pass but the first should be nearly free.
"""

import time
from pathlib import Path

import numpy as np

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.job import gpus_of, simulated, zeros
from benchmarks.simulations.matmul import CASES
from virtual_cuda import PacedCuda

PASSES = 8
COLUMNS = 64
TARGET = 1.3  # for the time of all the passes, divided by that of one read


def main() -> None:
    case = CASES["reference"]
    rows, depth, _ = case.sides
    block = np.zeros((depth, COLUMNS), np.float32)
    small = np.zeros((16 * case.gpus, 16), np.float32)
    with temporary_folder(Path()) as folder:
        a = zeros(case, (rows, depth), folder / "a.npy")
        with simulated(PacedCuda(gpus_of(case), case.hardware), folder):
            # One tiny tile for each GPU makes its context and runs its self-test.
            blockmm.matmul(small, small[:16], tile=(16, 16, 16), devices=case.devices)
            times = [time.perf_counter()]
            with blockmm.operator(a, devices=case.devices) as operator:
                for _ in range(PASSES):
                    operator.gram(block)
                    times.append(time.perf_counter())
    file_bytes = 4 * rows * depth
    reads = operator.stats.bytes_read / file_bytes
    read_seconds = file_bytes / case.hardware.disk
    ratio = (times[-1] - times[0]) / read_seconds
    print("SIMULATED seconds a pass:", *(f"{seconds:.2f}" for seconds in np.diff(times)))
    print(f"The file was read {reads:.2f} times, and one read takes {read_seconds:.2f} s.")
    print(f"All passes took {ratio:.2f}× that: target {TARGET}, {'met' if ratio < TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
