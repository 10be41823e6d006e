"""Describe a job on a simulated machine, set that machine up, and find the job's floor.

The *floor* is the least time that the hardware allows, whatever the software does.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

from blockmm.util import system
from blockmm.util.dtypes import as_dtype, product_dtype
from virtual_cuda import PacedCuda, VirtualCard
from virtual_cuda.hardware import Hardware

GB = 10**9
_INT8_PRODUCTS_IN_EMULATION = 16  # one for each modulus, and the guard's


@dataclass(frozen=True)
class Case:
    """A product, the machine on which it is simulated, and the targets for its time."""

    sides: tuple[int, int, int]  # rows, depth, columns
    dtype: str
    target: float | None = None  # for the floor divided by the wall time
    options: dict = field(default_factory=dict)
    # A run from files is a first call. One from RAM is a second, whose GPUs have started and been tested.
    on_disk: bool = True
    gpus: int = 10
    hardware: Hardware = field(default_factory=Hardware)
    is_uneven: bool = False  # whether two GPUs have half the speed, and two a tenth of the memory
    baseline: str | None = None  # the name of a case to compare with
    target_speedup: float | None = None  # over the baseline

    @property
    def devices(self) -> str:
        """The `devices` option that names all the GPUs."""
        return f"0-{self.gpus - 1}"

    @property
    def unit(self) -> str:
        """The arithmetic units that do the products, as `Hardware` names their rates."""
        precision = self.options.get("precision")
        if self.dtype == "int8" or precision == "fp64-emulated":
            return "int8"
        if "float16" in self.dtype or precision in ("bf16", "fp16"):
            return "half"
        return "float64" if self.dtype == "float64" else "float32"


def gpus_of(case: Case) -> list[VirtualCard]:
    """Make new virtual GPUs for a case."""
    hardware = case.hardware
    gpus = [VirtualCard(hardware.card_bytes, hardware.model, hardware.capability) for _ in range(case.gpus)]
    if case.is_uneven:
        gpus[2].taken = gpus[7].taken = 9 * GB
        gpus[0].speed = gpus[5].speed = 0.5
    return gpus


def floor_seconds(case: Case, gpus: list[VirtualCard]) -> float:
    """Return the longest time of any one resource, if every byte moves once and the GPUs' rates add up."""
    rows, depth, columns = case.sides
    hardware = case.hardware
    dtype = as_dtype(case.dtype)
    input_bytes = (rows + columns) * depth * dtype.itemsize
    uploaded_bytes = (rows + columns) * depth * (2 if case.unit == "half" else dtype.itemsize)
    result_bytes = rows * columns * product_dtype(dtype).itemsize

    rate = sum(gpu.speed for gpu in gpus) * hardware.product_rate(case.unit)
    if case.options.get("precision") == "fp64-emulated":
        rate /= _INT8_PRODUCTS_IN_EMULATION
    rate /= (7 / 8) ** case.options.get("strassen", 0)

    arithmetic = 2 * rows * depth * columns / rate
    all_links = (uploaded_bytes + result_bytes) / hardware.all_links
    each_link = max(uploaded_bytes, result_bytes) / (case.gpus * hardware.link)
    storage = (input_bytes + result_bytes) / (hardware.disk if case.on_disk else hardware.all_host_copies)
    return max(arithmetic, all_links, each_link, storage)


def zeros(case: Case, shape: tuple[int, int], path: Path) -> object:
    """Return an operand that takes no room: a sparse file at `path`, or pages that are never written."""
    if not case.on_disk:
        return system.allocate_matrix(shape, as_dtype(case.dtype))
    np.lib.format.open_memmap(path, "w+", case.dtype, shape)
    return path


@contextmanager
def simulated(cuda: PacedCuda, folder: Path) -> Iterator[PacedCuda]:
    """Install a simulated machine, with a new calibration cache in `folder`.

    So blockmm starts knowing nothing of that machine, and never takes its rates for the real one's.
    """
    with mock.patch.dict(os.environ, BLOCKMM_CACHE_DIR=str(folder)), cuda.installed():
        yield cuda
