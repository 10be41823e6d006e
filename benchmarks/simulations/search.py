"""Search 1,000,000 × 768 against itself on simulated GPUs, and set the time against a triangle's arithmetic.

There is no data, so as many candidates leave each strip as in searches of real data. The host merges them
with its real code, on this machine's real cores.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.job import Case, gpus_of, simulated, zeros
from blockmm.forms.topk import TopKWriter
from blockmm.util.geometry import Box
from virtual_cuda import PacedCuda
from virtual_cuda.hardware import H100

ROWS = 1_000_000
DEPTH = 768
K = 10
_TEN_GPUS = Case((ROWS, DEPTH, ROWS), "float32", on_disk=False)
MACHINES = {"ten RTX 3080s": _TEN_GPUS, "one H100": replace(_TEN_GPUS, gpus=1, hardware=H100)}
# Each function's options, and the share of entries that leave a GPU as candidates. For top-k that is 50 in
# each row, as measured on real data. The threshold looks for near-duplicates, which one row in five has.
SEARCHES = {"topk": ({"k": K}, 50 / ROWS), "threshold": ({"minimum": 1.0}, 0.2 / ROWS)}


@contextmanager
def _merging_invented_candidates(cpu_seconds: list[float]) -> Iterator[None]:
    """Give the real merge as many candidates as left the GPU, at random places in their strip.

    Each has a higher score than all before it, since a real candidate has beaten its row's cutoff too.
    The CPU time of each merge is appended to `cpu_seconds`.
    """
    real_put = TopKWriter.put
    seeds = itertools.count()

    def put(writer: TopKWriter, box: Box, parts: tuple[np.ndarray, ...]) -> int:
        seed = next(seeds)
        count = len(parts[0])
        random = np.random.default_rng(seed)
        # A strip of a self-search has candidates for its rows and for its columns, in equal numbers.
        side = box.T if seed % 2 else box
        rows, columns = (random.integers(lines.start, lines.stop, count) for lines in side)
        rows.sort()
        values = seed + random.random(count, np.float32)
        start = time.thread_time()
        nbytes = real_put(writer, box, (rows, columns, values, parts[3]))
        cpu_seconds.append(time.thread_time() - start)
        return nbytes

    with mock.patch.object(TopKWriter, "put", put):
        yield


def simulate(case: Case, search: str, trace: Path | None = None) -> dict:
    """Run one of the `SEARCHES` on a case's machine, and return its times in seconds."""
    function = getattr(blockmm, search)
    options, candidate_share = SEARCHES[search]
    merging_seconds: list[float] = []
    with temporary_folder(Path()) as folder:
        x = blockmm.open_matrix(zeros(case, case.sides[:2], folder / "x.npy"))
        with (
            simulated(PacedCuda(gpus_of(case), case.hardware, candidate_share), folder) as cuda,
            _merging_invented_candidates(merging_seconds),
        ):
            # One tiny tile for each GPU makes its context and runs its self-test.
            small = zeros(replace(case, on_disk=False), (16 * case.gpus, 16), Path())
            blockmm.matmul(small, small[:16], tile=(16, 16, 16), devices=case.devices)
            start = time.perf_counter()
            result = function(x, x.T, trace=trace, devices=case.devices, **options)
            wall = time.perf_counter() - start
    # The scores are symmetric, so only one triangle needs computing.
    floor = ROWS * (ROWS + 1) * DEPTH / (case.gpus * case.hardware.product_rate("float32"))
    return {
        "floor": floor,
        "wall": wall,
        "merging": sum(merging_seconds),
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
    simulate(replace(_TEN_GPUS, sides=(20_000, DEPTH, 20_000), gpus=1), "topk")
    for machine in arguments.machine or MACHINES:
        for search in arguments.search or SEARCHES:
            found = simulate(replace(MACHINES[machine], on_disk=arguments.from_file), search, arguments.trace)
            floor, wall = found["floor"], found["wall"]
            print(f"SIMULATED {search} on {machine}")
            print(f"  {wall:.2f} s, {floor / wall:.2f} of the floor of {floor:.2f} s")
            print(f"  without {found['startup']:.2f} s of pinning: {floor / (wall - found['startup']):.2f}")
            print(f"  the host's merge took {found['merging']:.1f} core-seconds")
            print(f"  predicted {found['predicted']:.2f} s: {found['tiles']}", flush=True)


if __name__ == "__main__":
    main()
