"""Find the CPU's fastest libraries by a short measurement, which is remembered between processes.

On a shared server, other programs usually run during the measurement. So everything that decides *how* to
multiply is timed on one thread by that thread's own CPU time, which a neighbour does not stretch. Only the
gain from using all the cores needs the wall clock, and it is trusted only if the process had those cores.

A *unit* is a kind of arithmetic: the *full* ones are float32 and float64, and the *narrow* ones bf16 and
int8. A *thin* product has a right operand of only a few columns.
"""

import hashlib
import json
import math
import platform
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from blockmm.devices import calibration_cache
from blockmm.errors import log
from blockmm.kernels import onednn
from blockmm.kernels.libraries import LIBRARIES, Gemm, available_libraries
from blockmm.kernels.switches import run_settings
from blockmm.util import host
from blockmm.util.thread_pools import thread_pools

T = TypeVar("T")
Sides = tuple[int, int, int]  # rows, depth, columns

# This is part of the processor's name, so that figures from another way of measuring are never used.
_METHOD_VERSION = 2
_SQUARE = 640, 640, 640
_SMALL_SQUARE = 192, 192, 192
_THIN_ROWS = 4096
_THIN_DEPTH = 1000
_THIN_COLUMNS = 32, 64, 128
_ROUNDS = 5
_COARSE_TICK_SECONDS = 0.9e-3  # ticks last 1 to 16 ms, which is as long as a whole product
_ALL_CORES_SECONDS = 0.2  # long enough for idle cores to wake
_MIN_NARROW_GAIN = 1.3  # bf16 and int8 products need extra passes over the tile
_MIN_CLEAR_GAIN = 1.1  # a smaller difference between two libraries may be noise
# A calibration expires, since runs correct its rates but not its choice of library.
_LIFETIME_SECONDS = 7 * 86_400
_LIFETIME_IF_BUSY_SECONDS = 3600
_FULL_UNITS = ("float32", "float64")
_NARROW_UNITS = {"bf16": torch.bfloat16, "int8": torch.int8}
# As Linux names them on x86-64 and on Arm. Older int8 instructions saturate on the largest values.
_INSTRUCTION_SETS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "int8": {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"},
}


class Calibration(NamedTuple):
    """The fastest ways to multiply on this CPU, and their speeds."""

    single_library: str  # the key of `LIBRARIES` for float32
    double_library: str  # and for float64
    # Operations a second on all the cores. "bf16" and "int8" are here only where they are clearly faster.
    rates: dict[str, float]
    max_thin_columns: int = 0  # oneDNN is faster than `single_library` for up to so many columns
    was_busy: bool = False  # if so, `rates` are those of one core times the number of cores


def calibrate(cores: int) -> Calibration:
    """Return what is known of this processor, and measure it first if that is missing or has expired."""
    name = processor_name(cores)
    facts = calibration_cache.recall(name)
    if not _is_usable(facts):
        measured = measure_processor(cores)
        log.info("measured this processor: %s", measured)
        facts = _encode(measured)
        calibration_cache.remember(name, facts)
    return _decode(facts)


def _is_usable(facts: calibration_cache.Facts) -> bool:
    """Tell whether a cached calibration is complete and recent, and names libraries that work here."""
    libraries = {facts.get("single library"), facts.get("double library")}
    if not libraries <= set(available_libraries()) or not facts.keys() >= set(_FULL_UNITS):
        return False
    age = time.time() - facts.get("probed", 0)
    return bool(age <= facts.get("lifetime", 0))


def _encode(calibration: Calibration) -> calibration_cache.Facts:
    """Return a new calibration's entry in the cache, where None erases what an earlier one found."""
    return {
        "single library": calibration.single_library,
        "double library": calibration.double_library,
        "thin columns": calibration.max_thin_columns or None,
        "probed": time.time(),
        "lifetime": _LIFETIME_IF_BUSY_SECONDS if calibration.was_busy else _LIFETIME_SECONDS,
        **dict.fromkeys(_NARROW_UNITS),
        **calibration.rates,
    }


def _decode(facts: calibration_cache.Facts) -> Calibration:
    """Return the calibration that `_encode` stored. Its short lifetime shows that the CPU was busy."""
    return Calibration(
        facts["single library"],
        facts["double library"],
        rates={unit: facts[unit] for unit in (*_FULL_UNITS, *_NARROW_UNITS) if facts.get(unit)},
        max_thin_columns=int(facts.get("thin columns") or 0),
        was_busy=facts.get("lifetime") == _LIFETIME_IF_BUSY_SECONDS,
    )


@cache
def processor_description() -> list[str]:
    """Return the lines of /proc/cpuinfo that name the model and its instruction sets, each once."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))})
    return []


@cache
def processor_name(cores: int) -> str:
    """Return the key of this processor in the calibration cache.

    Unlike nodes may share a home folder, so the key covers everything that decides the speed.
    """
    processor = [platform.machine(), platform.processor(), *processor_description()]
    blas = {
        getattr(pool, "architecture", "")
        for pool in thread_pools().lib_controllers
        if "numpy" in pool.filepath
    }
    setup = [_METHOD_VERSION, processor, sorted(blas), cores, torch.__version__, np.__version__]
    return f"cpu {hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]}"


def measure_processor(cores: int) -> Calibration:
    """Measure one core, and scale its rates by the gain from using all of them."""
    one_core = _call_with_threads(1, _measure_one_core)
    speedup: float | None = 1.0
    if cores > 1:
        speedup = _call_with_threads(cores, partial(_speedup_of_all_cores, one_core, cores))
    rates = {unit: rate * (speedup or cores) for unit, rate in one_core.rates.items()}
    return one_core._replace(rates=rates, was_busy=speedup is None)


def _call_with_threads(count: int, function: Callable[[], T]) -> T:
    """Call a function with the settings of a run whose library calls have `count` threads."""

    def call() -> T:
        torch.get_num_threads()  # torch applies the count to a new thread when it is first asked for it.
        return function()

    # A thread of its own is free of the caller's autocast and default device.
    with run_settings(count), ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _measure_one_core() -> Calibration:
    """Choose a library for each full type, and find the narrow types and thin shapes that are faster."""
    libraries = {}
    rates = {}
    for unit in _FULL_UNITS:
        products = {name: _product_call(LIBRARIES[name], _SQUARE, unit) for name in available_libraries()}
        library_rates = rates_by_cpu_time(products, _SQUARE)
        libraries[unit] = choose_library(library_rates)
        rates[unit] = library_rates[libraries[unit]]
    narrow_products = {
        unit: torch_product_call(_NARROW_UNITS[unit], _SQUARE) for unit in usable_narrow_units()
    }
    for unit, rate in rates_by_cpu_time(narrow_products, _SQUARE).items():
        if rate >= _MIN_NARROW_GAIN * rates["float32"]:
            rates[unit] = rate
    max_thin_columns = _max_thin_columns(libraries["float32"])
    return Calibration(libraries["float32"], libraries["float64"], rates, max_thin_columns)


def choose_library(rates: dict[str, float]) -> str:
    """Return the library that usually suits this processor, unless another is clearly faster.

    A neighbour on the core's other hardware thread stretches CPU time too, and evens the libraries out.
    torch multiplies with MKL, which keeps its best kernels for Intel's processors.
    """
    is_intel = any("Intel" in line for line in processor_description())
    usual = "openblas" if "openblas" in rates and not is_intel else "torch"
    fastest = max(rates, key=rates.__getitem__)
    return fastest if rates[fastest] >= _MIN_CLEAR_GAIN * rates[usual] else usual


def rates_by_cpu_time(products: Mapping[str, Callable[[], object]], sides: Sides) -> dict[str, float]:
    """Return each product's operations a second in its best call, since noise only ever slows one.

    The products take turns, so that a change in the processor's speed favours none of them.
    """
    clock = _finest_clock()
    seconds = dict.fromkeys(products, math.inf)
    for _ in range(_ROUNDS):
        for name, product in products.items():
            start = clock()
            product()
            seconds[name] = min(seconds[name], clock() - start)
    return {name: 2 * math.prod(sides) / best for name, best in seconds.items()}


def _finest_clock() -> Callable[[], float]:
    """Return the thread's CPU clock, or the wall clock on a system that counts CPU time in whole ticks."""
    start = time.thread_time()
    while (tick := time.thread_time() - start) == 0:
        pass
    return time.thread_time if tick < _COARSE_TICK_SECONDS else time.perf_counter


def _product_call(gemm: Gemm, sides: Sides, dtype: str) -> Callable[[], None]:
    """Return a call of `gemm` on matrices of ones, to be timed."""
    rows, depth, columns = sides
    shapes = (rows, columns), (rows, depth), (depth, columns)
    out, a, b = (torch.from_numpy(np.ones(shape, dtype)) for shape in shapes)
    return partial(gemm, out, a, b, True)


def torch_product_call(dtype: torch.dtype, sides: Sides) -> Callable[[], torch.Tensor]:
    """Return a call of torch's product in any type, on entries of 127, where bad int8 units saturate."""
    a, b = (torch.full(shape, 127, dtype=dtype) for shape in (sides[:2], sides[1:]))
    return partial(torch._int_mm if dtype == torch.int8 else torch.mm, a, b)


def usable_narrow_units() -> list[str]:
    """Return the narrow types for which the processor has instructions, and this torch uses them."""
    instruction_sets = {word for line in processor_description() for word in line.split()}
    return [
        unit for unit in _NARROW_UNITS if instruction_sets & _INSTRUCTION_SETS[unit] and _torch_can_use(unit)
    ]


def _torch_can_use(unit: str) -> bool:
    """Tell whether torch multiplies in a narrow type at a useful speed, and without saturating."""
    # The product is small, since one of the full size takes seconds where torch falls back to a plain loop.
    products = {
        "narrow": torch_product_call(_NARROW_UNITS[unit], _SMALL_SQUARE),
        "float32": torch_product_call(torch.float32, _SMALL_SQUARE),
    }
    try:
        rates = rates_by_cpu_time(products, _SMALL_SQUARE)
        saturates = unit == "int8" and (products["narrow"]() != 127 * 127 * _SMALL_SQUARE[1]).any()
    except RuntimeError:
        return False
    # The quarter is a loose bar, which only rules out that loop. The real gain is measured later.
    return rates["narrow"] > rates["float32"] / 4 and not saturates


def _max_thin_columns(library: str) -> int:
    """Return the most columns for which oneDNN clearly beats `library`, or 0 if it never does."""
    if not onednn.passes_self_test():
        return 0
    gemms = {"onednn": onednn.multiply, library: LIBRARIES[library]}
    max_columns = 0
    for columns in _THIN_COLUMNS:
        sides = _THIN_ROWS, _THIN_DEPTH, columns
        products = {name: _product_call(gemm, sides, "float32") for name, gemm in gemms.items()}
        rates = rates_by_cpu_time(products, sides)
        if rates["onednn"] < _MIN_CLEAR_GAIN * rates[library]:
            break
        max_columns = columns
    return max_columns


def _speedup_of_all_cores(one_core: Calibration, cores: int) -> float | None:
    """Return how many times faster all the cores multiply than one, or None if others were using them."""
    # Many cores need a larger product to keep them all at work.
    side = 1024 if cores < 16 else 2048
    product = _product_call(LIBRARIES[one_core.single_library], (side, side, side), "float32")
    start = time.perf_counter()
    cpu_start = time.process_time()
    best_seconds = math.inf
    while (call_start := time.perf_counter()) - start < _ALL_CORES_SECONDS:
        product()
        best_seconds = min(best_seconds, time.perf_counter() - call_start)
    cpu_seconds = time.process_time() - cpu_start
    wall_seconds = time.perf_counter() - start
    if not host.had_cores(cpu_seconds, cores * wall_seconds):
        return None
    speedup = 2 * side**3 / best_seconds / one_core.rates["float32"]
    # Threads that spin while they wait for one that is held up count as running, but gain nothing.
    return min(speedup, cores) if speedup >= 1 else None
