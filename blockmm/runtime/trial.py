"""Once a process, each card multiplies a small known case through its real pipeline before it is trusted."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from blockmm import record
from blockmm.dtypes import FLOAT32, FLOAT64, as_dtype
from blockmm.errors import LaneFault, LaneOutOfMemory, NoDeviceLeftError, WrongTileError, log
from blockmm.forms.base import Layout
from blockmm.forms.dense import Dense
from blockmm.kernels.base import Kernel
from blockmm.options import Options
from blockmm.planning.machine import CPU, Machine, Processor
from blockmm.planning.tiler import make_plan
from blockmm.product import Product
from blockmm.runtime import speed_trial
from blockmm.runtime.fold import Delivery
from blockmm.runtime.learning import card_name
from blockmm.runtime.pipeline import run_tiles
from blockmm.runtime.timeline import Timeline
from blockmm.storage.journal import Checkpoint, History

_SIDES, _TILE = (139, 150, 131), (128, 64, 128)
_MEMORY = 1 << 26
_HALVES = {"fp16": "float16", "bf16": "bfloat16"}
FORCES_TF32 = (
    "it rounds float32 products to TF32 although that is switched off; unset NVIDIA_TF32_OVERRIDE, "
    "or ask for precision='tf32'"
)

# By card and trial: what was wrong with its product, or None. A trial that raised has no verdict, since a
# card that was out of memory a moment ago may work now.
_verdicts: dict[tuple[str, str], str | None] = {}
_one_lane_a_card: dict[str, threading.Lock] = defaultdict(threading.Lock)


def needs_ieee(kernel: Kernel) -> bool:
    return kernel.precision == "full" and kernel.accumulator_dtype.name not in ("float64", "complex128")


def _trials(kernel: Kernel) -> list[str]:
    return ["works", "ieee"] if needs_ieee(kernel) else ["works"]


def known_fault(uuid: str, kernel: Kernel) -> str | None:
    return next(filter(None, (_verdicts.get((uuid, trial)) for trial in _trials(kernel))), None)


def admit(kernel: Kernel, lane: Processor) -> Processor:
    """The lane, less any units that fail their trial. Runs under the run's switches."""
    if lane.traits == CPU:
        return lane
    with _one_lane_a_card[lane.uuid]:
        for trial in _trials(kernel):
            if fault := _verdict(lane, trial):
                raise LaneFault(fault)
        log.debug("%s has passed its trials", lane.name)
        if (unit := kernel.unit(lane)) not in lane.rates:
            return lane
        if unit not in _HALVES or _sums_halves(lane, unit):
            _learn_speed(lane, unit)
            return lane
    log.warning("%s has no %s units that this torch can sum in float32, so it widens them", lane.name, unit)
    return replace(lane, rates={name: rate for name, rate in lane.rates.items() if name != unit})


def _sums_halves(lane: Processor, unit: str) -> bool:
    with suppress(LaneFault):
        return not _verdict(lane, unit)
    return False


def _learn_speed(lane: Processor, unit: str) -> None:
    """For later plans. A card that is short of memory just now is timed another day."""
    if unit not in record.recall(card_name(lane.uuid)):
        with suppress(LaneOutOfMemory):
            if rates := speed_trial.time_card(lane, unit):
                record.remember(card_name(lane.uuid), rates)


def _verdict(lane: Processor, trial: str) -> str | None:
    if (lane.uuid, trial) not in _verdicts:
        _verdicts[lane.uuid, trial] = _run_trial(lane, trial)
    return _verdicts[lane.uuid, trial]


def _run_trial(lane: Processor, trial: str) -> str | None:
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(FLOAT32) for shape in (_SIDES[:2], _SIDES[1:]))
    if trial == "ieee":
        # Exact in float32, and lost in TF32.
        a *= np.float32(1 + 2**-12)
    elif trial in _HALVES:
        # Sums that a half could not hold.
        a *= 37
    dtype, found = as_dtype(_HALVES.get(trial, FLOAT32)), np.zeros(_SIDES[::2], FLOAT32)
    product = Product.of(a.astype(dtype), b.astype(dtype), found, Options(tile=_TILE), Dense)
    machine = Machine((replace(lane, memory=_MEMORY),), host_memory=_MEMORY, cores=1)
    plan, timeline = make_plan(product.problem(History()), machine), Timeline()
    writer = product.form.writer(product.form, Layout(plan.chunks, _MEMORY))
    try:
        run_tiles(
            product,
            plan,
            plan.tiles(),
            Delivery(product.form, writer, Checkpoint(History()), timeline),
            timeline,
        )
    except WrongTileError:
        pass
    except NoDeviceLeftError as error:
        raise LaneFault(*error.faults.values()) from error
    if np.array_equal(found, a.astype(FLOAT64) @ b):
        return None
    return (
        FORCES_TF32
        if trial == "ieee"
        else "it got a known product wrong; have the card and its driver checked"
    )
