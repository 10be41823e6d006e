"""Know the common GPUs by name, so that a run can be planned before they are measured, or without them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from blockmm.errors import InputError, quoted
from blockmm.planning.machine import CUDA, Machine, Processor

GB = 10**9
CONTEXT_SECONDS = 0.5  # to create a CUDA context; reports give 0.3 to 0.8
_CONTEXT_BYTES = 400_000_000  # of a GPU's memory, for a context and cuBLAS
_DESCRIBED_HOST_MEMORY = 64 * GB
_BUSY_LINKS = 4  # A server can feed so many links at their full rate.


def attainable(peaks: Mapping[str, float]) -> dict[str, float]:
    """Return the rates that real products reach: 65 to 80% of the peak, and more on the few float64 units.

    A *unit* is the arithmetic hardware for one type, such as "float32" or "bf16".
    """
    return {unit: peak * (0.9 if unit == "float64" else 0.72) for unit, peak in peaks.items()}


@dataclass(frozen=True)
class GpuSpec:
    """The data sheet of one model of GPU."""

    memory: int
    link_rate: float  # bytes a second each way, as a GPU gets them while its neighbours are busy too
    teraflops: Mapping[str, float]  # the vendor's rates for dense matrices, by unit

    @property
    def rates(self) -> dict[str, float]:
        """The operations a second that can be expected of each unit."""
        return attainable({unit: rate * 1e12 for unit, rate in self.teraflops.items()})


def _all_units(float32: float, float64: float, tf32: float, half: float, int8: float) -> dict[str, float]:
    """Return the rates of a GPU from Ampere on, which runs bf16 and fp16 at the same rate `half`."""
    return {"float32": float32, "float64": float64, "tf32": tf32, "bf16": half, "fp16": half, "int8": int8}


_HOPPER_TERAFLOPS = _all_units(67, 67, 495, 989, 1979)
KNOWN_GPUS = {
    "GTX1080Ti": GpuSpec(11 * GB, 6e9, {"float32": 11.3, "float64": 0.35}),
    "RTX2080Ti": GpuSpec(11 * GB, 6e9, {"float32": 13.4, "float64": 0.42, "fp16": 53.8, "int8": 215}),
    "RTX3080": GpuSpec(10 * GB, 12e9, _all_units(29.8, 0.47, 29.8, 59.5, 238)),
    "A100": GpuSpec(80 * GB, 24e9, _all_units(19.5, 19.5, 156, 312, 624)),
    "H100": GpuSpec(80 * GB, 50e9, _HOPPER_TERAFLOPS),
    "H200": GpuSpec(141 * GB, 50e9, _HOPPER_TERAFLOPS),  # One on its own moved 55 GB/s each way.
}


def known_gpu(model: str) -> str | None:
    """Return the key in `KNOWN_GPUS` for a name such as "NVIDIA GeForce RTX 3080", if there is one."""
    squeezed = model.replace(" ", "").lower()
    for name in KNOWN_GPUS:
        # One further digit makes another model ("A1000"). Several are a size of memory ("H100 80GB").
        if re.search(name.lower() + r"(?!\d$|\d\D)", squeezed):
            return name
    return None


def usable_gpu_memory(free: int) -> int:
    """Return what is left of a GPU's free memory after a context, cuBLAS and 4% for other programs."""
    return max(0, free - _CONTEXT_BYTES - free // 25)


def describe_machine(description: str) -> Machine:
    """Return the machine that a text such as "10xRTX3080" stands for, with 64 GB of host memory."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})\s*[x×]\s*)?(.+)", str(description).strip())
    name = known_gpu(match[2]) if match else None
    if match is None or name is None:
        raise InputError(
            f"unknown machine {quoted(str(description))}: write it as '10xRTX3080', "
            f"with one of {', '.join(KNOWN_GPUS)}"
        )
    count = int(match[1] or 1)
    gpu = KNOWN_GPUS[name]
    memory = usable_gpu_memory(gpu.memory)
    lanes = tuple(
        Processor(
            f"cuda:{index}", name, CUDA, memory, gpu.rates, gpu.link_rate, startup_seconds=CONTEXT_SECONDS
        )
        for index in range(count)
    )
    return Machine(lanes, _DESCRIBED_HOST_MEMORY, total_link_rate=_BUSY_LINKS * gpu.link_rate)
