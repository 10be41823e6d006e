"""Find the CPU's fastest libraries by a short measurement, which is remembered between processes."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import torch

from blockmm.errors import log
from blockmm.kernels.libraries import LIBRARIES, available_libraries, thread_pools
from blockmm.kernels.switches import arithmetic

_SIDE = 1024
# A wrong choice is remembered. So a turn outlasts the spinning of the last library's threads and the waking
# of idle cores, and a second round makes up for a burst of noise.
_TURN_SECONDS, _ROUNDS = 0.15, 2
_WORTH_A_DETOUR = 1.3  # bf16 and int8 products need extra passes over the tile


class Calibration(NamedTuple):
    single_library: str
    double_library: str
    rates: dict[str, float]  # operations a second, on all the cores


@cache
def calibrate(cores: int) -> Calibration:
    folder = Path(os.environ.get("BLOCKMM_CACHE_DIR") or platformdirs.user_cache_dir("blockmm"))
    path = folder / f"cpu-{_setup_digest(cores)}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        known = Calibration(**json.loads(path.read_text()))
        if {*known[:2]} <= {*available_libraries()} and min(
            known.rates["float32"], known.rates["float64"]
        ) > 0:
            return known
    # A thread of its own is free of the caller's autocast and default device.
    with arithmetic(cores), ThreadPoolExecutor(1) as thread:
        measured = thread.submit(_measure, min(2 * _SIDE, _SIDE * max(1, cores // 8))).result()
    log.info("measured this processor: %s", measured)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measured._asdict()))
    return measured


def _setup_digest(cores: int) -> str:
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
    return hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]


def _rate(product: Callable[[], object], side: int, seconds: float = _TURN_SECONDS) -> float:
    """That of the best call, since noise only ever slows one. 0 if this build cannot run it."""
    best, deadline = np.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or best == np.inf:
        try:
            product()
        except RuntimeError:
            return 0.0
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def _products(side: int) -> Iterator[tuple[tuple[str, str], Callable[[], object]]]:
    """Each way to multiply, by unit and library."""
    for unit, dtype in (("float32", torch.float32), ("float64", torch.float64)):
        operand, out = torch.ones(side, side, dtype=dtype), torch.zeros(side, side, dtype=dtype)
        for name in available_libraries():
            yield (unit, name), partial(LIBRARIES[name], out, operand, operand, True)

    def glance(product: Callable[..., object], dtype: torch.dtype) -> float:
        small = torch.ones(side // 4, side // 4, dtype=dtype)
        return max(_rate(partial(product, small, small), side // 4, 0.01) for _ in range(2))

    for unit, dtype, product in (("bf16", torch.bfloat16, torch.mm), ("int8", torch.int8, torch._int_mm)):
        # Without the instructions these take seconds at full size.
        if glance(product, dtype) > glance(torch.mm, torch.float32) / 10:
            full = torch.full((side, side), 127, dtype=dtype)
            # Older int8 instructions saturate on the largest values.
            if unit == "bf16" or (product(full, full) == 127 * 127 * side).all():
                yield (unit, "torch"), partial(product, full, full)


def _measure(side: int) -> Calibration:
    products = dict(_products(side))
    turns = [(_rate(product, side), *key) for _ in range(_ROUNDS) for key, product in products.items()]
    # The fastest of each unit comes last, and stays.
    rates = {unit: rate for rate, unit, _ in sorted(turns)}
    fastest = {unit: library for _, unit, library in sorted(turns)}
    for unit in ("bf16", "int8"):
        if rates.get(unit, 0) < _WORTH_A_DETOUR * rates["float32"]:
            rates.pop(unit, None)
    return Calibration(fastest["float32"], fastest["float64"], rates)
