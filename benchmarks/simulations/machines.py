"""Judge the planner on random simulated machines, which it knows only by measuring them.

On each machine, blockmm runs a job once to learn the rates, and once more to be judged. That time should be
near its own prediction, and near the best of several tiles that are forced on it.
"""

import argparse
import math
import random
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import blockmm
from benchmarks.inputs import temporary_folder
from benchmarks.simulations.job import Case, floor_seconds, simulated, zeros
from blockmm.errors import BudgetError
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import Hardware

_FLOOR_SECONDS = 2.5
_SHAPES = {"square": (1, 1, 1), "deep": (1, 16, 1), "wide": (4, 1, 4), "tall": (16, 2, 1)}
_MAX_SLOWDOWN = 1.15  # against the best forced tile
_MAX_PREDICTION_ERROR = 0.25


def draw(seed: int) -> tuple[Case, list[VirtualCard]]:
    """Draw a machine with unequal GPUs, and a job that is grown until its floor there is a few seconds."""
    chance = random.Random(seed)

    def log_uniform(low: float, high: float) -> float:
        return math.exp(chance.uniform(math.log(low), math.log(high)))

    link = log_uniform(3e9, 50e9)
    disk = log_uniform(0.1e9, 12e9)
    all_links = link * log_uniform(2, 8)
    hardware = Hardware("Unheard Of", disk=disk, link=link, all_links=all_links)
    gpu_count = chance.randint(1, 10)
    gpus = [
        VirtualCard(hardware.card_bytes, hardware.model, speed=log_uniform(0.3, 1.5))
        for _ in range(gpu_count)
    ]
    proportions = chance.choice(list(_SHAPES.values()))
    dtype = chance.choice(["float32", "float64"])
    case = Case((0, 0, 0), dtype, hardware=hardware, gpus=gpu_count)
    side = 200.0
    while floor_seconds(case, gpus) < _FLOOR_SECONDS:
        side *= 1.02
        case = replace(case, sides=tuple(round(side * share) for share in proportions))
    return case, gpus


def forced_tiles(case: Case) -> list[tuple[int, int, int]]:
    """Return tiles that a user might choose: square grids, and whole rows shared out among the GPUs."""
    rows, depth, columns = case.sides
    grids = {(2, 2), (4, 4), (8, 8), (case.gpus, 1), (4 * case.gpus, 1)}
    return [
        (math.ceil(rows / down), min(depth, 2048), math.ceil(columns / across))
        for down, across in sorted(grids)
    ]


def judge(seed: int, parent: Path) -> dict:
    """Return a seed's job, with its time, its predicted time and the best time of the forced tiles."""
    case, gpus = draw(seed)
    rows, depth, columns = case.sides
    with temporary_folder(parent) as folder, simulated(PacedCuda(gpus, case.hardware), folder):
        a = zeros(case, (rows, depth), folder / "a.npy")
        b = zeros(case, (depth, columns), folder / "b.npy")

        def run(tile: tuple[int, int, int] | None = None) -> tuple[float, float]:
            """Return the measured and the predicted seconds of one product."""
            out = folder / f"{time.time_ns()}.zarr"
            start = time.perf_counter()
            result = blockmm.matmul(a, b, out, devices="all", tile=tile)
            return time.perf_counter() - start, result.plan.seconds

        run()  # blockmm learns the machine's rates from this one.
        seconds, predicted = run()
        forced_seconds = []
        for tile in forced_tiles(case):
            with suppress(BudgetError):
                forced_seconds.append(run(tile)[0])
    return {"case": case, "seconds": seconds, "predicted": predicted, "best forced": min(forced_seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(12))
    parser.add_argument("--folder", type=Path, default=Path())
    arguments = parser.parse_args()
    print("SIMULATED   GPUs  disk GB/s  link GB/s  wall s  of best forced  predicted/wall  job")
    for seed in arguments.seeds:
        found = judge(seed, arguments.folder)
        case = found["case"]
        seconds = found["seconds"]
        slowdown = seconds / found["best forced"]
        prediction_ratio = found["predicted"] / seconds
        is_met = slowdown <= _MAX_SLOWDOWN and abs(prediction_ratio - 1) <= _MAX_PREDICTION_ERROR
        verdict = "" if is_met else ", MISSED"
        print(
            f"{seed:<9}  {case.gpus:5}  {case.hardware.disk / 1e9:9.2f}  {case.hardware.link / 1e9:9.1f}  "
            f"{seconds:6.2f}  {slowdown:14.2f}  {prediction_ratio:14.2f}  "
            f"{' × '.join(map(str, case.sides))} {case.dtype}{verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
