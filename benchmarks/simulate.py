"""Run the real planner, scheduler and CUDA back end at full size on ten simulated GPUs, without data."""

import argparse
import json
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from blockmm.kernels.choice import choose_kernel
from blockmm.kernels.selection import Everything
from blockmm.operations.local import Local, compute
from blockmm.operations.order import Epilogue, Order
from blockmm.operations.receivers import Delivery
from blockmm.operations.resources import Resources
from blockmm.operations.stats import write_trace
from blockmm.planning.problem import Output
from blockmm.planning.storage import Storage
from blockmm.scheduler.job import Job
from blockmm.scheduler.timeline import Timeline
from blockmm.sinks.base import Sink
from blockmm.sinks.journal import History
from blockmm.sinks.place import MemoryPlace
from blockmm.sources.imagined import ImaginedSource
from blockmm.sources.matrix import Matrix
from tests.virtual_cuda import PacedCuda, VirtualCard

GB = 10**9


@dataclass(frozen=True)
class Case:
    sides: tuple[int, int, int]  # rows, depth, columns
    dtype: str
    target: float | None = None
    host_memory: int = 64 * GB
    on_disk: bool = True
    cards: int = 10
    is_uneven: bool = False
    strassen: int = 0


_FLOAT64 = Case((50_000,) * 3, "float64", 0.90)
_DEEP = Case((4096, 1_310_720, 4096), "float32", 0.90)
_SCALING = Case((24_576,) * 3, "float64", on_disk=False)
CASES = {
    "reference": Case((70_711,) * 3, "float32", 0.95),
    "tight": Case((70_711,) * 3, "float32", 0.85, host_memory=8 * GB),
    "float64": _FLOAT64,
    "uneven": replace(_FLOAT64, target=0.85, is_uneven=True),
    "deep": _DEEP,
    "scaling": _SCALING,
    "scaling-one-card": replace(_SCALING, target=0.95, cards=1),
    "deep-no-disk": replace(_DEEP, target=None, on_disk=False),
    "float64-strassen-1": replace(_FLOAT64, target=None, strassen=1),
    "float64-strassen-2": replace(_FLOAT64, target=None, strassen=2),
}


class PacedSource(ImaginedSource):
    def __init__(self, cuda: PacedCuda, shape: tuple[int, int], dtype: np.dtype, on_disk: bool) -> None:
        super().__init__("a simulated matrix", shape, dtype)
        self.storage = Storage("file" if on_disk else "memory")
        self._cuda = cuda

    def read(self, box, into) -> None:
        if self.storage.medium == "memory":
            self._cuda.copy_on_host(into.nbytes)
        else:
            rows_adjoin = len(box.columns) == self.shape[1]
            self._cuda.use_disk(into.nbytes, into.nbytes if rows_adjoin else into[0].nbytes)


class PacedSink(Sink):
    def __init__(self, cuda: PacedCuda, dtype: np.dtype, on_disk: bool) -> None:
        self.place, self.dtype = MemoryPlace(), dtype
        self._cuda, self._on_disk = cuda, on_disk
        self.entries = 0

    @property
    def output(self) -> Output:
        return Output(self.dtype.itemsize, self._on_disk, self.dtype.itemsize * self._on_disk)

    def stored_bytes(self, chunks) -> int:
        return 0

    def put(self, box, parts) -> None:
        with self._cuda.lock:
            self.entries += box.area
        if not self._on_disk:
            self._cuda.copy_on_host(parts[0].nbytes)
            return
        # zarr stores an edge chunk at full size, after a copy that pads it.
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        for chunk in box.cut_on_grid(self.chunks):
            if chunk.shape != self.chunks or box.shape[1] != self.chunks[1]:
                self._cuda.copy_on_host(chunk.area * self.dtype.itemsize)
            self._cuda.use_disk(chunk_bytes, chunk_bytes)

    def open(self) -> None:
        return None


def cards_of(case: Case) -> list[VirtualCard]:
    cards = [VirtualCard() for _ in range(case.cards)]
    if case.is_uneven:
        cards[2].taken = cards[7].taken = 9 * GB
        cards[0].speed = cards[5].speed = 0.5
    return cards


def floor_seconds(case: Case, cuda: PacedCuda) -> float:
    """From the job and the machine alone: every byte moves once, and the cards' rates add up."""
    rows, depth, columns = case.sides
    hardware, item = cuda.hardware, np.dtype(case.dtype).itemsize
    inputs, result = (rows + columns) * depth * item, rows * columns * item
    rate = sum(card.speed for card in cuda.cards) * hardware.flops[getattr(torch, case.dtype)]
    links = max((inputs + result) / hardware.all_links, max(inputs, result) / (case.cards * hardware.link))
    return max(2 * rows * depth * columns / rate, links, (inputs + result) / hardware.disk * case.on_disk)


def round_robin_bytes(case: Case, card_bytes: int = 9 * GB) -> int:
    """What cuBLASXt's scheme uploads: equal square tiles of A, B and C, two of each on a card."""
    rows, depth, columns = case.sides
    item = np.dtype(case.dtype).itemsize
    side = math.isqrt(card_bytes // 6 // item)
    return (rows * math.ceil(columns / side) + columns * math.ceil(rows / side)) * depth * item


def simulate(case: Case, trace: Path | None = None) -> dict:
    rows, depth, columns = case.sides
    dtype = np.dtype(case.dtype)
    with PacedCuda(cards_of(case)).installed() as cuda:
        a, b = (
            Matrix(PacedSource(cuda, shape, dtype, case.on_disk))
            for shape in ((rows, depth), (depth, columns))
        )
        job = Job(a, b, choose_kernel(dtype, dtype, dtype, "full", case.strassen), Everything(dtype.itemsize))
        order = Order(job, Epilogue(dtype), PacedSink(cuda, dtype, case.on_disk))
        local = Local(
            Resources("all", host_memory=case.host_memory, cores=16, usable_memory=case.host_memory)
        )
        timeline = Timeline(keep_spans=trace is not None)

        start = time.perf_counter()
        plan = local.plan(order, History())
        order.sink.start(plan.chunks)
        compute(
            order, plan, History(), Delivery(order, plan, timeline, lambda box: None), timeline, lambda: None
        )
        wall = time.perf_counter() - start

    if order.sink.entries != rows * columns:
        raise SystemExit("the simulated run did not write every entry once")
    if trace:
        write_trace(trace, timeline.tally)
    floor = floor_seconds(case, cuda)
    return {
        "floor_seconds": floor,
        "wall_seconds": wall,
        "efficiency": floor / wall,
        "predicted_seconds": plan.seconds,
        "bytes_read": timeline.tally.counts["bytes_read"],
        "bytes_uploaded": cuda.bytes_uploaded,
        "round_robin_bytes_uploaded": round_robin_bytes(case),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="may be repeated; default: all")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trace", type=Path, help="write the last case's timeline here")
    arguments = parser.parse_args()
    names = list(arguments.case or CASES)
    if "scaling" in names and "scaling-one-card" not in names:
        names.append("scaling-one-card")

    # torch imports much of itself at the virtual CUDA's first operations.
    simulate(Case((512,) * 3, "float64", cards=1, strassen=1))
    results = {}
    if not arguments.json:
        print(
            "SIMULATED           floor s  wall s  floor/wall  target  predicted s  read GB  uploaded GB "
            " round-robin GB"
        )
    for name in names:
        found = results[name] = simulate(CASES[name], arguments.trace)
        if not arguments.json:
            print(
                f"{name:<19} {found['floor_seconds']:7.2f} {found['wall_seconds']:7.2f} "
                f"{found['efficiency']:11.3f} "
                f"{CASES[name].target or '':>7} {found['predicted_seconds']:12.2f} "
                f"{found['bytes_read'] / GB:8.0f} "
                f"{found['bytes_uploaded'] / GB:12.0f} {found['round_robin_bytes_uploaded'] / GB:15.0f}",
                flush=True,
            )
    baselines = {
        "scaling": "scaling-one-card",
        "float64-strassen-1": "float64",
        "float64-strassen-2": "float64",
    }
    for name, baseline in baselines.items():
        if {name, baseline} <= results.keys():
            results[name]["speedup"] = results[baseline]["wall_seconds"] / results[name]["wall_seconds"]
            if not arguments.json:
                print(f"{name} is {results[name]['speedup']:.2f}× as fast as {baseline}")
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
