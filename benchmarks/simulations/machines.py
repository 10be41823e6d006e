"""Judge the planner on simulated machines that it knows only by measuring them."""

import argparse
import math
import random
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import blockmm
from benchmarks.simulations.matmul import Case, floor_seconds, new_record, zeros
from blockmm.errors import BudgetError
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import Hardware

_FLOOR_SECONDS = 2.5
_SHAPES = {"square": (1, 1, 1), "deep": (1, 16, 1), "wide": (4, 1, 4), "tall": (16, 2, 1)}
_MOST_SLOWER, _MOST_OFF = 1.15, 0.25


def draw(seed: int) -> tuple[Case, list[VirtualCard]]:
    chance = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(chance.uniform(math.log(low), math.log(high)))

    link = between(3e9, 50e9)
    hardware = Hardware("Unheard Of", disk=between(0.1e9, 12e9), link=link, all_links=link * between(2, 8))
    cards = [
        VirtualCard(hardware.card_bytes, hardware.model, speed=between(0.3, 1.5))
        for _ in range(chance.randint(1, 10))
    ]
    proportions, side = chance.choice([*_SHAPES.values()]), 200.0
    case = Case((0, 0, 0), chance.choice(["float32", "float64"]), hardware=hardware, cards=len(cards))
    while floor_seconds(case, cards) < _FLOOR_SECONDS:
        side *= 1.02
        case = replace(case, sides=tuple(round(side * share) for share in proportions))
    return case, cards


def forced_tiles(case: Case) -> list[tuple[int, int, int]]:
    rows, depth, columns = case.sides
    grids = (2, 2), (4, 4), (8, 8), (case.cards, 1), (4 * case.cards, 1)
    return [(-(-rows // down), min(depth, 2048), -(-columns // across)) for down, across in sorted({*grids})]


def judge(seed: int, parent: Path) -> dict:
    case, cards = draw(seed)
    rows, depth, columns = case.sides
    with (
        tempfile.TemporaryDirectory(prefix="blockmm-simulation-", dir=parent) as folder,
        new_record(Path(folder)),
        PacedCuda(cards, case.hardware).installed(),
    ):
        a, b = (
            zeros(case, (rows, depth), Path(folder, "a.npy")),
            zeros(case, (depth, columns), Path(folder, "b.npy")),
        )

        def run(tile: tuple[int, int, int] | None = None) -> tuple[float, float]:
            start, out = time.perf_counter(), Path(folder, f"{time.time_ns()}.zarr")
            result = blockmm.matmul(a, b, out, devices="all", tile=tile)
            return time.perf_counter() - start, result.plan.seconds

        run()  # the one from which it learns
        (seconds, predicted), forced = run(), []
        for tile in forced_tiles(case):
            with suppress(BudgetError):
                forced.append(run(tile)[0])
    return {"case": case, "seconds": seconds, "predicted": predicted, "best forced": min(forced)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(12))
    parser.add_argument("--folder", type=Path, default=Path())
    arguments = parser.parse_args()
    print("SIMULATED  cards  disk GB/s  link GB/s  wall s  of best forced  predicted/wall  job")
    for seed in arguments.seeds:
        found = judge(seed, arguments.folder)
        case, seconds = found["case"], found["seconds"]
        slower, off = seconds / found["best forced"], found["predicted"] / seconds
        verdict = "" if slower <= _MOST_SLOWER and abs(off - 1) <= _MOST_OFF else ", MISSED"
        print(
            f"{seed:<9}  {case.cards:5}  {case.hardware.disk / 1e9:9.2f}  {case.hardware.link / 1e9:9.1f}  "
            f"{seconds:6.2f}  {slower:14.2f}  {off:14.2f}  "
            f"{' × '.join(map(str, case.sides))} {case.dtype}{verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
