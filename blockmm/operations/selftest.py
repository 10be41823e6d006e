"""Once a process, each card multiplies a small known case through its real pipeline before it is trusted."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from blockmm.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType
from blockmm.errors import NoDeviceLeftError, WrongTileError, log
from blockmm.geometry import Box, Tile
from blockmm.kernels.base import Kernel
from blockmm.kernels.product import Product
from blockmm.kernels.selection import Everything
from blockmm.planning.machine import Machine, Processor
from blockmm.planning.problem import Output
from blockmm.planning.tiler import make_plan
from blockmm.scheduler.job import Job
from blockmm.scheduler.run import run_tiles
from blockmm.scheduler.timeline import Timeline
from blockmm.sources.matrix import Matrix
from blockmm.sources.memory import MemorySource

_SIDES, _TILE = (139, 150, 131), (128, 64, 128)
_HALVES = {"fp16": FLOAT16, "bf16": BFLOAT16}
_FORCES_TF32 = (
    "it rounds float32 products to TF32 although that is switched off; unset NVIDIA_TF32_OVERRIDE, "
    "or ask for precision='tf32'"
)

# By card and trial: what went wrong, or None.
_verdicts: dict[tuple[str, str], str | None] = {}


def _trials(kernel: Kernel) -> list[str]:
    needs_ieee = kernel.precision == "full" and kernel.accumulator_dtype.name not in ("float64", "complex128")
    return ["works", *["ieee"] * needs_ieee]


def known_fault(uuid: str, kernel: Kernel) -> str | None:
    return next(filter(None, (_verdicts.get((uuid, trial)) for trial in _trials(kernel))), None)


def lacks(uuid: str, unit: str) -> bool:
    """Whether this torch failed to sum that unit's halves in float32 there, so that they must be widened."""
    return bool(_verdicts.get((uuid, unit)))


def pass_trials(machine: Machine, kernel: Kernel) -> bool:
    """Try the untried cards, under the run's switches. False if the machine is not as it was planned."""
    cards = {lane.uuid: lane for lane in machine.lanes if not lane.on_host}
    if not cards:
        return True
    with ThreadPoolExecutor(len(cards), "blockmm trial") as threads:
        return all(list(threads.map(lambda lane: _try_card(lane, kernel), cards.values())))


def _try_card(lane: Processor, kernel: Kernel) -> bool:
    unit = kernel.unit(lane)
    for trial in [*_trials(kernel), *[unit] * (unit in _HALVES and unit in lane.rates)]:
        if (lane.uuid, trial) not in _verdicts:
            _verdicts[lane.uuid, trial] = _run_trial(lane, trial)
        if _verdicts[lane.uuid, trial]:
            return False
    log.debug("%s has passed its trials", lane.name)
    return True


class _Collector:
    def __init__(self) -> None:
        self.product = np.zeros(_SIDES[::2], FLOAT64)

    def put(self, box: Box, depth: range, parts: tuple[Array, ...]) -> None:
        self.product[box.slices] = parts[0]

    def commit(self, tile: Tile) -> None:
        pass


def _run_trial(lane: Processor, trial: str) -> str | None:
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(FLOAT32) for shape in (_SIDES[:2], _SIDES[1:]))
    if trial == "ieee":
        # Exact in float32, and lost in TF32.
        a *= np.float32(1 + 2**-12)
    elif trial in _HALVES:
        # Sums that a half could not hold.
        a *= 37
    dtype: DType = _HALVES.get(trial, FLOAT32)
    left, right = (Matrix(MemorySource(values.astype(dtype))) for values in (a, b))
    job = Job(left, right, Product(dtype, FLOAT32), Everything(4))
    machine = Machine((replace(lane, memory=1 << 26),), host_memory=1 << 26, cores=1)
    plan = make_plan(job.problem(Output(4, on_disk=False), job.whole, _TILE), machine)
    collector = _Collector()
    try:
        run_tiles(job, plan, plan.tiles(), collector, Timeline())
    except WrongTileError:
        pass
    except NoDeviceLeftError as error:
        return error.last_reason
    if np.array_equal(collector.product, a.astype(FLOAT64) @ b):
        return None
    return (
        _FORCES_TF32
        if trial == "ieee"
        else "it got a known product wrong; have the card and its driver checked"
    )
