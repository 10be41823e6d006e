"""Once a process, each card multiplies a small known case through its real pipeline before it is trusted."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from blockmm.devices import calibration_cache
from blockmm.errors import LaneFault, LaneOutOfMemory, NoDeviceLeftError, WrongTileError, log
from blockmm.forms.base import WriterSetup
from blockmm.forms.dense import DenseForm
from blockmm.kernels.base import Kernel
from blockmm.kernels.gemm import EMULATED
from blockmm.options import Options
from blockmm.planning.machine import CPU, Machine, Processor
from blockmm.planning.search import make_plan
from blockmm.product import Product
from blockmm.runtime.hardware import speed_test
from blockmm.runtime.hardware.rate_updates import card_name
from blockmm.runtime.tiles.delivery import Delivery
from blockmm.runtime.tiles.pipeline import run_tiles
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, as_dtype, product_dtype

_SIDES, _TILE = (139, 150, 131), (128, 64, 128)
_EMULATED_SIDES = 41, 59, 43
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
    return kernel.arithmetic.precision == "full" and kernel.arithmetic.accumulator_dtype.name not in (
        "float64",
        "complex128",
    )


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
        if _has_units(lane, unit, kernel.arithmetic.precision):
            _learn_speed(lane, unit)
            return lane
    if unit == "int8":
        log.warning("%s did not pass the trial of its int8 units, so it uses float units", lane.name)
    else:
        log.warning(
            "%s has no %s units that this torch can sum in float32, so it widens them", lane.name, unit
        )
    return replace(lane, rates={name: rate for name, rate in lane.rates.items() if name != unit})


def _has_units(lane: Processor, unit: str, precision: str) -> bool:
    if unit != "int8" and unit not in _HALVES:
        return True
    with suppress(LaneFault):
        return not _verdict(lane, EMULATED if precision == EMULATED else unit)
    return False


def _learn_speed(lane: Processor, unit: str) -> None:
    """For later plans. A card that is busy or short of memory just now is timed another day."""
    if not lane.is_busy and unit not in calibration_cache.recall(card_name(lane.uuid)):
        with suppress(LaneOutOfMemory):
            if rates := speed_test.time_card(lane, unit):
                calibration_cache.remember(card_name(lane.uuid), rates)


def _verdict(lane: Processor, trial: str) -> str | None:
    if (lane.uuid, trial) not in _verdicts:
        _verdicts[lane.uuid, trial] = _run_trial(lane, trial)
    return _verdicts[lane.uuid, trial]


def _known_case(trial: str) -> tuple[Array, Array, Options]:
    """Operands whose product float64 holds exactly."""

    def whole(limit: int, sides: tuple[int, int, int] = _SIDES) -> list[Array]:
        random = np.random.default_rng(0)
        return [random.integers(-limit, limit, shape) for shape in (sides[:2], sides[1:])]

    if trial == EMULATED:
        a, b = whole(1 << 22, _EMULATED_SIDES)
        return a, b, Options(precision=EMULATED, dtype=FLOAT64)
    if trial == "int8":
        a, b = whole(128)
        return a.astype(np.uint8), b.astype(np.int8), Options(tile=_TILE)
    # Exact in float32, and lost in TF32; or with sums that a half could not hold.
    factor, (a, b) = 1 + 2**-12 if trial == "ieee" else 37 if trial in _HALVES else 1, whole(4)
    dtype = as_dtype(_HALVES.get(trial, FLOAT32))
    return (a * factor).astype(dtype), b.astype(dtype), Options(tile=_TILE)


def _run_trial(lane: Processor, trial: str) -> str | None:
    a, b, options = _known_case(trial)
    expected = a.astype(FLOAT64) @ b.astype(FLOAT64)
    found = np.zeros(expected.shape, options.dtype or product_dtype(a.dtype, b.dtype))
    product = Product.of(a, b, found, options, DenseForm)
    machine = Machine((replace(lane, memory=_MEMORY),), host_memory=_MEMORY, cores=1)
    plan, timeline = make_plan(product.problem(History()), machine), Timeline()
    writer = product.writer(WriterSetup(plan.chunks, _MEMORY))
    try:
        run_tiles(
            product,
            plan,
            plan.tiles(),
            Delivery(product, writer, Checkpoint(History()), timeline),
            timeline,
        )
    except WrongTileError:
        pass
    except NoDeviceLeftError as error:
        raise LaneFault(*error.faults.values()) from error
    # The emulation's last few roundings stay under a half.
    if np.array_equal(found.round() if trial == EMULATED else found, expected):
        return None
    return (
        FORCES_TF32
        if trial == "ieee"
        else "it got a known product wrong; have the card and its driver checked"
    )
