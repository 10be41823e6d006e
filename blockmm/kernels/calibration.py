"""Find the CPU's fastest libraries by a short measurement, which is remembered between processes."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from blockmm import record
from blockmm.errors import log
from blockmm.kernels.libraries import LIBRARIES, available_libraries, thread_pools
from blockmm.kernels.switches import arithmetic

T = TypeVar("T")

_SIDE, _GLANCE_SIDE = 1024, 256
# A library's first turn also has to outlast the waking of idle cores, or the spinning of another's threads.
_FIRST_TURN_SECONDS, _TURN_SECONDS = 0.2, 0.06
_WORTH_A_DETOUR = 1.3  # bf16 and int8 products need extra passes over the tile
_LIFETIME_SECONDS = 7 * 86_400  # runs correct the rates, but not the choice of library
_FULL = ("float32", "float64")
_NARROW = {"bf16": torch.bfloat16, "int8": torch.int8}


class Calibration(NamedTuple):
    single_library: str
    double_library: str
    rates: dict[str, float]  # operations a second, on all the cores


def calibrate(cores: int) -> Calibration:
    facts = record.recall(processor_name(cores))
    is_usable = {facts.get("single library"), facts.get("double library")} <= {*available_libraries()}
    if (
        not is_usable
        or not facts.keys() >= {*_FULL}
        or time.time() - facts.get("probed", 0) > _LIFETIME_SECONDS
    ):
        measured = _measure(cores)
        log.info("measured this processor: %s", measured)
        facts = {"single library": measured.single_library, "double library": measured.double_library}
        facts |= dict.fromkeys(_NARROW) | measured.rates | {"probed": time.time()}
        record.remember(processor_name(cores), facts)
    rates = {unit: facts[unit] for unit in (*_FULL, *_NARROW) if facts.get(unit)}
    return Calibration(facts["single library"], facts["double library"], rates)


@cache
def processor_name(cores: int) -> str:
    """Home folders are shared between unlike nodes, so everything that decides the speed is in the key."""
    processor = [platform.machine(), platform.processor()]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        processor += sorted({line for line in lines if line.startswith(("model", "flags", "CPU part"))})
    blas = {
        getattr(pool, "architecture", "")
        for pool in thread_pools().lib_controllers
        if "numpy" in pool.filepath
    }
    setup = [processor, sorted(blas), cores, torch.__version__, np.__version__]
    return f"cpu {hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]}"


def _rate(
    product: Callable[[], object], side: int, seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """That of the best call, since noise only ever slows one. 0 if this build cannot run it."""
    best, deadline = np.inf, time.perf_counter() + seconds
    while time.perf_counter() < deadline or best == np.inf:
        start = clock()
        try:
            product()
        except RuntimeError:
            return 0.0
        best = min(best, max(1e-9, clock() - start))
    return 2 * side**3 / best


def _torch_product(dtype: torch.dtype, side: int) -> Callable[[], torch.Tensor]:
    operand = torch.full((side, side), 127, dtype=dtype)
    return partial(torch._int_mm if dtype == torch.int8 else torch.mm, operand, operand)


def _narrow_units() -> list[str]:
    """Those that the processor has instructions for. Without them a full-sized product takes seconds."""

    def glance(dtype: torch.dtype) -> float:
        # By the thread's own time, which a busy machine does not stretch.
        product = _torch_product(dtype, _GLANCE_SIDE)
        return max(_rate(product, _GLANCE_SIDE, 0, time.thread_time) for _ in range(3))

    least = glance(torch.float32) / 2
    units = [unit for unit, dtype in _NARROW.items() if glance(dtype) > least]
    # Older int8 instructions saturate on the largest values.
    if "int8" in units and (_torch_product(torch.int8, _GLANCE_SIDE)() != 127 * 127 * _GLANCE_SIDE).any():
        units.remove("int8")
    return units


def _turns(side: int, narrow_units: list[str]) -> Iterator[tuple[float, str, str]]:
    """The rate of each unit with each library."""
    for library in available_libraries():
        for unit, seconds in zip(_FULL, (_FIRST_TURN_SECONDS, _TURN_SECONDS), strict=True):
            operand, out = torch.from_numpy(np.ones((2, side, side), unit))
            yield (
                _rate(partial(LIBRARIES[library], out, operand, operand, True), side, seconds),
                unit,
                library,
            )
        for unit in narrow_units if library == "torch" else ():
            yield _rate(_torch_product(_NARROW[unit], side), side, _TURN_SECONDS), unit, library


def _on_threads(count: int, function: Callable[[], T]) -> T:
    def call() -> T:
        torch.get_num_threads()  # which applies the count to this thread
        return function()

    # A thread of its own is free of the caller's autocast and default device.
    with arithmetic(count), ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _measure(cores: int) -> Calibration:
    side, narrow_units = min(2 * _SIDE, _SIDE * max(1, cores // 8)), _on_threads(1, _narrow_units)
    # The fastest of each unit comes last, and stays.
    turns = _on_threads(cores, lambda: sorted(_turns(side, narrow_units)))
    rates, fastest = {unit: rate for rate, unit, _ in turns}, {unit: library for _, unit, library in turns}
    useful = {
        u: rate for u, rate in rates.items() if u in _FULL or rate >= _WORTH_A_DETOUR * rates["float32"]
    }
    return Calibration(fastest["float32"], fastest["float64"], useful)
