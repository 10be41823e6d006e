"""Search 1,000,000 × 768 against itself on simulated GPUs, and set the time against a triangle's arithmetic.

There is no data, so what depends on it is charged at the rates that searches of real data have.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import blockmm
from benchmarks.simulate import Case, cards_of, new_record, zeros
from blockmm.forms.ranking import Ranking
from blockmm.forms.topk import LargestWriter
from tests.virtual_cuda import PacedCuda
from tests.virtual_cuda.hardware import H100

ROWS, DEPTH, K = 1_000_000, 768, 10
_TEN_CARDS = Case((ROWS, DEPTH, ROWS), "float32", on_disk=False)
MACHINES = {"ten RTX 3080s": _TEN_CARDS, "one H100": replace(_TEN_CARDS, cards=1, hardware=H100)}
# The options, and the share of entries that leave a card: 50 for each row, as measured; and near-duplicates.
SEARCHES = {"topk": ({"k": K}, 50 / ROWS), "threshold": ({"minimum": 1.0}, 0.2 / ROWS)}
_MERGING_SECONDS = 0.3e-6  # for each contender, on one core of a Zen 4


def _ranking_is_charged():
    def merge(self, rows, columns, values, room):
        time.sleep(len(rows) * _MERGING_SECONDS)

    def begin(self, rows, k, order, real=Ranking.__init__):
        real(self, rows, k, order)
        self.columns[...] = range(k)

    return mock.patch.object(LargestWriter, "_merge", merge), mock.patch.object(Ranking, "__init__", begin)


def simulate(case: Case, search: str, trace: Path | None = None) -> dict:
    (options, hits), call = SEARCHES[search], getattr(blockmm, search)
    options = options | {"devices": f"0-{case.cards - 1}"}
    merging, filled = _ranking_is_charged()
    with tempfile.TemporaryDirectory(prefix="blockmm-simulation-", dir=Path()) as folder:
        x = blockmm.open_matrix(zeros(case, case.sides[:2], Path(folder, "x.npy")))
        with (
            new_record(Path(folder)),
            PacedCuda(cards_of(case), case.hardware, hits).installed() as cuda,
            merging,
            filled,
        ):
            warm = zeros(replace(case, on_disk=False), (16 * case.cards, 16), Path())
            blockmm.matmul(warm, warm[:16], tile=(16, 16, 16), devices=options["devices"])
            start = time.perf_counter()
            result = call(x, x.T, trace=trace, **options)
            wall = time.perf_counter() - start
    floor = ROWS * (ROWS + 1) * DEPTH / (case.cards * case.hardware.product_rate("float32"))
    return {
        "floor": floor,
        "wall": wall,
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
    simulate(replace(_TEN_CARDS, sides=(20_000, DEPTH, 20_000), cards=1), "topk")
    for machine in arguments.machine or MACHINES:
        for search in arguments.search or SEARCHES:
            found = simulate(replace(MACHINES[machine], on_disk=arguments.from_file), search, arguments.trace)
            floor, wall = found["floor"], found["wall"]
            print(f"SIMULATED {search} on {machine}")
            print(f"  {wall:.2f} s, {floor / wall:.2f} of the floor of {floor:.2f} s")
            print(f"  without {found['startup']:.2f} s of pinning: {floor / (wall - found['startup']):.2f}")
            print(f"  predicted {found['predicted']:.2f} s: {found['tiles']}", flush=True)


if __name__ == "__main__":
    main()
