"""Test each GPU before it is trusted: once a process, it computes small known products through a real lane.

The cases are "works" (any product), "ieee" (float32 is not rounded to TF32), and one for each kind of narrow
arithmetic unit. A GPU that fails one of the first two is left out. One that fails another loses that unit.

A *lane* is the pipeline that uploads, multiplies and downloads on one device, and a `Processor` describes it.
A *unit*, such as "int8" or "bf16", counts as present while it has an entry in the processor's `rates`. The
case `EMULATED` tests float64 that is built from products on such units.
"""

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
from blockmm.runtime.hardware.rate_updates import gpu_cache_key
from blockmm.runtime.tiles.delivery import Delivery
from blockmm.runtime.tiles.pipeline import run_tiles
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.util.dtypes import FLOAT32, FLOAT64, Array, as_dtype, product_dtype

# Rows, depth and columns. They leave a ragged last tile along each side.
_SIDES = 139, 150, 131
_TILE = 128, 64, 128
_EMULATED_SIDES = 41, 59, 43  # smaller, since each emulated product takes many narrow ones
_MEMORY = 1 << 26  # the budget of a test, on the GPU and on the host
_HALF_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
FORCES_TF32 = (
    "it rounds float32 products to TF32 although that is switched off; unset NVIDIA_TF32_OVERRIDE, "
    "or ask for precision='tf32'"
)

# By a GPU's UUID and a case: what was wrong with its product, or None. A case that raised has no entry, since
# a GPU that was out of memory a moment ago may work now.
_faults: dict[tuple[str, str], str | None] = {}
_gpu_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)  # so that only one of its lanes tests it


def needs_ieee(kernel: Kernel) -> bool:
    """Tell whether a kernel relies on float32 products that are not rounded to TF32."""
    is_double = kernel.arithmetic.accumulator_dtype.name in ("float64", "complex128")
    return kernel.arithmetic.precision == "full" and not is_double


def known_fault(uuid: str, kernel: Kernel) -> str | None:
    """Return the reason why earlier tests rule a GPU out for a kernel, if they do."""
    faults = (_faults.get((uuid, case)) for case in _required_cases(kernel))
    return next(filter(None, faults), None)


def check_lane(kernel: Kernel, lane: Processor) -> Processor:
    """Return a lane's processor without any units that fail their test, or raise a `LaneFault`.

    It runs on the lane's thread, under the run's `switches.run_settings`.
    """
    if lane.traits == CPU:
        return lane
    with _gpu_locks[lane.uuid]:
        for case in _required_cases(kernel):
            if fault := _fault_in(lane, case):
                raise LaneFault(fault)
        log.debug("%s has passed its self-test", lane.name)
        unit = kernel.unit(lane)
        # The GPU lacks this unit, so the kernel will not use it.
        if unit not in lane.rates:
            return lane
        if _unit_works(lane, unit, kernel.arithmetic.precision):
            _measure_speed_once(lane, unit)
            return lane
    if unit == "int8":
        log.warning("%s did not pass the trial of its int8 units, so it uses float units", lane.name)
    else:
        log.warning(
            "%s has no %s units that this torch can sum in float32, so it widens them", lane.name, unit
        )
    return replace(lane, rates={name: rate for name, rate in lane.rates.items() if name != unit})


def _required_cases(kernel: Kernel) -> list[str]:
    return ["works", "ieee"] if needs_ieee(kernel) else ["works"]


def _unit_works(lane: Processor, unit: str, precision: str) -> bool:
    """Test a narrow unit. Any other has no test of its own, and counts as working."""
    if unit != "int8" and unit not in _HALF_DTYPES:
        return True
    with suppress(LaneFault):
        return not _fault_in(lane, EMULATED if precision == EMULATED else unit)
    return False


def _measure_speed_once(lane: Processor, unit: str) -> None:
    """Time a unit for later plans. A GPU that is busy or short of memory just now is timed another day."""
    key = gpu_cache_key(lane.uuid)
    if not lane.is_busy and unit not in calibration_cache.recall(key):
        with suppress(LaneOutOfMemory):
            if rates := speed_test.time_gpu(lane, unit):
                calibration_cache.remember(key, rates)


def _fault_in(lane: Processor, case: str) -> str | None:
    """Return what is wrong with a GPU's product in one case, which is computed only the first time."""
    if (lane.uuid, case) not in _faults:
        _faults[lane.uuid, case] = _run_case(lane, case)
    return _faults[lane.uuid, case]


def _run_case(lane: Processor, case: str) -> str | None:
    """Compute a case's product on the GPU, and return what is wrong with it, or None."""
    a, b, options = _operands_and_options(case)
    expected = a.astype(FLOAT64) @ b.astype(FLOAT64)
    found = np.zeros(expected.shape, options.dtype or product_dtype(a.dtype, b.dtype))
    product = Product.of(a, b, found, options, DenseForm)
    machine = Machine((replace(lane, memory=_MEMORY),), host_memory=_MEMORY, cores=1)
    plan = make_plan(product.problem(History()), machine)
    timeline = Timeline()
    writer = product.writer(WriterSetup(plan.chunks, _MEMORY))
    delivery = Delivery(product, writer, Checkpoint(History()), timeline)
    try:
        run_tiles(product, plan, plan.tiles(), delivery, timeline)
    except WrongTileError:
        pass  # That tile was not stored, so the comparison below fails too.
    except NoDeviceLeftError as error:
        raise LaneFault(*error.faults.values()) from error
    # The emulation's last few roundings stay under a half.
    if np.array_equal(found.round() if case == EMULATED else found, expected):
        return None
    if case == "ieee":
        return FORCES_TF32
    return "it got a known product wrong; have the GPU and its driver checked"


def _operands_and_options(case: str) -> tuple[Array, Array, Options]:
    """Return a case's operands, whose product float64 holds exactly."""
    if case == EMULATED:
        # Products of 44 bits are beyond float32, and 59 of them still add up exactly in float64.
        a, b = _random_integers(1 << 22, _EMULATED_SIDES)
        return a, b, Options(precision=EMULATED, dtype=FLOAT64)
    if case == "int8":
        a, b = _random_integers(128, _SIDES)
        # Negative entries wrap round, so A covers all of uint8, and B all of int8.
        return a.astype(np.uint8), b.astype(np.int8), Options(tile=_TILE)
    a, b = _random_integers(4, _SIDES)
    if case == "ieee":
        a = a * (1 + 2**-12)  # which is exact in float32, and lost in TF32
    elif case in _HALF_DTYPES:
        a = a * 37  # which gives sums that 16 bits could not hold
    dtype = as_dtype(_HALF_DTYPES.get(case, FLOAT32))
    return a.astype(dtype), b.astype(dtype), Options(tile=_TILE)


def _random_integers(limit: int, sides: tuple[int, int, int]) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    a = random.integers(-limit, limit, sides[:2])
    b = random.integers(-limit, limit, sides[1:])
    return a, b
