"""Find the CPU's fastest libraries by a short measurement, which is remembered between processes.

On a shared server, other programs usually run during the measurement. So everything that decides *how* to
multiply is timed on one thread by that thread's own CPU time, which a neighbour does not stretch. Only the
gain from using all the cores needs the wall clock, and it is trusted only if the process had those cores.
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
from blockmm.kernels.libraries import LIBRARIES, Gemm, available_libraries, thread_pools
from blockmm.kernels.switches import arithmetic
from blockmm.util import host

T = TypeVar("T")
Sides = tuple[int, int, int]  # rows, depth, columns

_METHOD = 2  # is part of the processor's name, so that figures from another method are never used
_SQUARE = 640, 640, 640
_SMALL_SQUARE = 192, 192, 192
_THIN_ROWS, _THIN_DEPTH = 4096, 1000
_THIN_COLUMNS = 32, 64, 128
_ROUNDS = 5
_COARSE_TICK_SECONDS = 0.9e-3  # ticks last 1 to 16 ms, which is as long as a whole product
_ALL_CORES_SECONDS = 0.2  # long enough for idle cores to wake
_MIN_NARROW_GAIN = 1.3  # bf16 and int8 products need extra passes over the tile
_MIN_CLEAR_GAIN = 1.1  # a smaller difference between two libraries may be noise
_LIFETIME_SECONDS = 7 * 86_400  # runs correct the rates, but not the choice of library
_LIFETIME_IF_BUSY_SECONDS = 3600
_FULL = ("float32", "float64")
_NARROW = {"bf16": torch.bfloat16, "int8": torch.int8}
# As Linux names them on x86-64 and on Arm. Older int8 instructions saturate on the largest values.
_INSTRUCTION_SETS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "int8": {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"},
}


class Calibration(NamedTuple):
    single_library: str
    double_library: str
    rates: dict[str, float]  # operations a second, on all the cores
    max_thin_columns: int = 0  # oneDNN is faster than `single_library` for up to so many columns
    was_busy: bool = False  # if so, `rates` are those of one core times the number of cores


def calibrate(cores: int) -> Calibration:
    """Return what is known of this processor, and measure it first if that is missing or has expired."""
    name = processor_name(cores)
    facts = calibration_cache.recall(name)
    has_libraries = {facts.get("single library"), facts.get("double library")} <= {*available_libraries()}
    if not has_libraries or not facts.keys() >= {*_FULL} or _has_expired(facts):
        measured = _measure(cores)
        log.info("measured this processor: %s", measured)
        facts = {
            "single library": measured.single_library,
            "double library": measured.double_library,
            "thin columns": measured.max_thin_columns or None,
            "probed": time.time(),
            "lifetime": _LIFETIME_IF_BUSY_SECONDS if measured.was_busy else _LIFETIME_SECONDS,
            **dict.fromkeys(_NARROW),
            **measured.rates,
        }
        calibration_cache.remember(name, facts)
    return Calibration(
        facts["single library"],
        facts["double library"],
        {unit: facts[unit] for unit in (*_FULL, *_NARROW) if facts.get(unit)},
        int(facts.get("thin columns") or 0),
        facts.get("lifetime") == _LIFETIME_IF_BUSY_SECONDS,
    )


def _has_expired(facts: calibration_cache.Facts) -> bool:
    return bool(time.time() - facts.get("probed", 0) > facts.get("lifetime", 0))


@cache
def _processor_description() -> list[str]:
    """Return the lines of /proc/cpuinfo that name the model and its instruction sets, each once."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))})
    return []


@cache
def processor_name(cores: int) -> str:
    """Home folders are shared between unlike nodes, so everything that decides the speed is in the key."""
    processor = [platform.machine(), platform.processor(), *_processor_description()]
    blas = {
        getattr(pool, "architecture", "")
        for pool in thread_pools().lib_controllers
        if "numpy" in pool.filepath
    }
    setup = [_METHOD, processor, sorted(blas), cores, torch.__version__, np.__version__]
    return f"cpu {hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]}"


def _measure(cores: int) -> Calibration:
    one_core = _on_threads(1, _measure_one_core)
    speedup = 1.0 if cores == 1 else _on_threads(cores, partial(_speedup_of_all_cores, one_core, cores))
    rates = {unit: rate * (speedup or cores) for unit, rate in one_core.rates.items()}
    return one_core._replace(rates=rates, was_busy=speedup is None)


def _on_threads(count: int, function: Callable[[], T]) -> T:
    def call() -> T:
        torch.get_num_threads()  # which applies the count to this thread
        return function()

    # A thread of its own is free of the caller's autocast and default device.
    with arithmetic(count), ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _measure_one_core() -> Calibration:
    fastest, rates = {}, {}
    for unit in _FULL:
        products = {name: _product(LIBRARIES[name], _SQUARE, unit) for name in available_libraries()}
        found = _rates_by_cpu_time(products, _SQUARE)
        fastest[unit] = _choose_library(found)
        rates[unit] = found[fastest[unit]]
    narrow = {unit: _narrow_product(_NARROW[unit], _SQUARE) for unit in _narrow_units()}
    for unit, rate in _rates_by_cpu_time(narrow, _SQUARE).items():
        if rate >= _MIN_NARROW_GAIN * rates["float32"]:
            rates[unit] = rate
    return Calibration(fastest["float32"], fastest["float64"], rates, _max_thin_columns(fastest["float32"]))


def _choose_library(rates: dict[str, float]) -> str:
    """Return the library that usually suits this processor, unless another is clearly faster.

    A neighbour on the core's other hardware thread stretches CPU time too, and evens the libraries out.
    torch multiplies with MKL, which keeps its best kernels for Intel's processors.
    """
    is_intel = any("Intel" in line for line in _processor_description())
    usual = "openblas" if "openblas" in rates and not is_intel else "torch"
    fastest = max(rates, key=rates.__getitem__)
    return fastest if rates[fastest] >= _MIN_CLEAR_GAIN * rates[usual] else usual


def _rates_by_cpu_time(products: Mapping[str, Callable[[], object]], sides: Sides) -> dict[str, float]:
    """Return each product's operations a second in its best call, since noise only ever slows one.

    The products take turns, so that a change in the processor's speed favours none of them.
    """
    seconds, clock = dict.fromkeys(products, math.inf), _finest_clock()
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


def _product(gemm: Gemm, sides: Sides, dtype: str) -> Callable[[], None]:
    rows, depth, columns = sides
    shapes = (rows, columns), (rows, depth), (depth, columns)
    out, a, b = (torch.from_numpy(np.ones(shape, dtype)) for shape in shapes)
    return partial(gemm, out, a, b, True)


def _narrow_product(dtype: torch.dtype, sides: Sides) -> Callable[[], torch.Tensor]:
    a, b = (torch.full(shape, 127, dtype=dtype) for shape in (sides[:2], sides[1:]))
    return partial(torch._int_mm if dtype == torch.int8 else torch.mm, a, b)


def _narrow_units() -> list[str]:
    """Return the narrow types for which the processor has instructions, and this torch uses them."""
    instruction_sets = {word for line in _processor_description() for word in line.split()}
    units = []
    for unit, dtype in _NARROW.items():
        if not instruction_sets & _INSTRUCTION_SETS[unit]:
            continue
        # Where torch falls back to a plain loop, a product of the full size would take seconds.
        products = {
            "narrow": _narrow_product(dtype, _SMALL_SQUARE),
            "float32": _narrow_product(torch.float32, _SMALL_SQUARE),
        }
        with suppress(RuntimeError):
            rates = _rates_by_cpu_time(products, _SMALL_SQUARE)
            saturates = unit == "int8" and (products["narrow"]() != 127 * 127 * _SMALL_SQUARE[1]).any()
            if rates["narrow"] > rates["float32"] / 4 and not saturates:
                units.append(unit)
    return units


def _max_thin_columns(library: str) -> int:
    """Return the most columns for which oneDNN clearly beats `library`, or 0 if it never does."""
    most = 0
    for columns in _THIN_COLUMNS if onednn.passes_self_test() else ():
        sides = _THIN_ROWS, _THIN_DEPTH, columns
        gemms = {"onednn": onednn.multiply, library: LIBRARIES[library]}
        products = {name: _product(gemm, sides, "float32") for name, gemm in gemms.items()}
        rates = _rates_by_cpu_time(products, sides)
        if rates["onednn"] < _MIN_CLEAR_GAIN * rates[library]:
            break
        most = columns
    return most


def _speedup_of_all_cores(one_core: Calibration, cores: int) -> float | None:
    """Return how many times faster all the cores multiply than one, or None if others were using them."""
    side = 1024 if cores < 16 else 2048
    product = _product(LIBRARIES[one_core.single_library], (side, side, side), "float32")
    start, cpu_start = time.perf_counter(), time.process_time()
    best = math.inf
    while (call_start := time.perf_counter()) - start < _ALL_CORES_SECONDS:
        product()
        best = min(best, time.perf_counter() - call_start)
    if not host.had_cores(time.process_time() - cpu_start, cores * (time.perf_counter() - start)):
        return None
    speedup = 2 * side**3 / best / one_core.rates["float32"]
    # Threads that spin while they wait for one that is held up count as running, but gain nothing.
    return min(speedup, cores) if speedup >= 1 else None
