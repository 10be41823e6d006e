"""An operator over the reference job's 20 GB file on ten simulated cards, against one read of that file."""

import tempfile
import time
from pathlib import Path

import numpy as np

import blockmm
from benchmarks.simulations.matmul import CASES, cards_of, new_record, zeros
from virtual_cuda import PacedCuda

PASSES, COLUMNS, TARGET = 8, 64, 1.3


def main() -> None:
    case = CASES["reference"]
    shape, devices = case.sides[:2], f"0-{case.cards - 1}"
    block, small = np.zeros((shape[1], COLUMNS), np.float32), np.zeros((16 * case.cards, 16), np.float32)
    with tempfile.TemporaryDirectory(prefix="blockmm-simulation-", dir=Path()) as folder:
        a = zeros(case, shape, Path(folder, "a.npy"))
        with new_record(Path(folder)), PacedCuda(cards_of(case), case.hardware).installed():
            # Makes the contexts, and tries the cards.
            blockmm.matmul(small, small[:16], tile=(16, 16, 16), devices=devices)
            times = [time.perf_counter()]
            with blockmm.operator(a, devices=devices) as operator:
                for _ in range(PASSES):
                    operator.gram(block)
                    times.append(time.perf_counter())
    nbytes = 4 * shape[0] * shape[1]
    ratio = (times[-1] - times[0]) / (read := nbytes / case.hardware.disk)
    print("SIMULATED seconds a pass:", *(f"{seconds:.2f}" for seconds in np.diff(times)))
    print(
        f"The file was read {operator.stats.bytes_read / nbytes:.2f} times, and one read takes {read:.2f} s."
    )
    print(f"All passes took {ratio:.2f}× that: target {TARGET}, {'met' if ratio < TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
