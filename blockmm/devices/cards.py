"""List the GPUs, with what each can do and how busy it is.

Their state comes from NVML, since asking CUDA would leave a context, and its memory, on every GPU.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from blockmm.devices import cuda, nvml
from blockmm.planning.gpus import KNOWN_GPUS, attainable, known_gpu, usable_gpu_memory
from blockmm.util.units import format_bytes

_NEARLY_FULL_BYTES = 200_000_000
_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
# These two are heuristics, which let a GPU count as idle despite light use, such as driving a display.
_MAX_IDLE_LOAD_PERCENT = 10
_MAX_IDLE_MEMORY_SHARE = 0.2
_DEFAULT_LINK_RATE = 12e9  # bytes a second, about what PCIe 3.0 x16 delivers


@dataclass(frozen=True)
class Card:
    """One GPU: its fixed properties, and its state when `find_cards` looked."""

    name: str  # as torch calls it, such as "cuda:0"
    model: str
    uuid: str
    capability: tuple[int, int]  # CUDA's compute capability
    multiprocessors: int
    total_memory: int
    has_context: bool  # whether this process has a CUDA context on it
    has_kernels: bool  # whether this build of torch has code that runs on it
    free_memory: int  # including what torch has cached in this process
    smi_index: int | None = None  # its number in nvidia-smi, which may differ from torch's
    load: int | None = None  # per cent
    is_held: bool = False  # whether another process holds it exclusively

    @property
    def obstacle(self) -> str | None:
        """The reason why no run can use this GPU now, if there is one."""
        if not self.has_kernels:
            return cuda.NO_KERNELS
        if self.is_held:
            return "another process holds it exclusively"
        if usable_gpu_memory(self.free_memory) < _NEARLY_FULL_BYTES:
            return f"it has only {format_bytes(self.free_memory)} free"
        return None

    @property
    def is_usable(self) -> bool:
        return self.obstacle is None

    @property
    def is_busy(self) -> bool:
        """Whether its load is too high for an idle GPU. An unknown load counts as none."""
        return (self.load or 0) > _MAX_IDLE_LOAD_PERCENT

    @property
    def is_idle(self) -> bool:
        """Whether nobody else seems to use this GPU, so that a run may take it without being told to."""
        used_share = 1 - self.free_memory / self.total_memory
        return self.is_usable and not self.is_busy and used_share <= _MAX_IDLE_MEMORY_SHARE

    @property
    def reduced_units(self) -> tuple[str, ...]:
        """The reduced precisions for which this GPU has tensor cores."""
        # The capability decides, since torch's `is_bf16_supported` also counts slow emulation.
        if self.capability < (7, 0):
            return ()
        if self.capability < (8, 0):
            return ("fp16",)
        if os.environ.get(_TF32_OVERRIDE) == "0":
            return ("bf16", "fp16")
        return ("tf32", "bf16", "fp16")

    @property
    def forces_tf32(self) -> bool:
        """Whether the environment makes cuBLAS use TF32 for float32 products.

        The variable acts beneath torch, and the small product of a self-test need not reveal it.
        """
        return self.capability >= (8, 0) and os.environ.get(_TF32_OVERRIDE, "") not in ("", "0")

    @property
    def rates(self) -> dict[str, float]:
        """The operations a second to expect in each precision that this GPU supports.

        The peak figures come from a table of known models, or else from an estimate. `attainable` lowers them
        to what real products reach.
        """
        known_model = known_gpu(self.model)
        rates = KNOWN_GPUS[known_model].rates if known_model else attainable(self._estimate_peak_rates())
        supported = ["float32", "float64", *self.reduced_units]
        if self.capability >= (7, 5):  # Turing brought int8 tensor cores
            supported.append("int8")
        return {unit: rates[unit] for unit in supported if unit in rates}

    def _estimate_peak_rates(self) -> dict[str, float]:
        """Estimate the rates of a model whose vendor figures we lack, from its number of multiprocessors."""
        major, minor = self.capability
        # All of these figures are rough. A multiprocessor has 128 float32 units from capability 8.6 on, and
        # mostly 64 before. Each does two operations a cycle, at about 1.5 to 1.7 GHz.
        float32 = self.multiprocessors * (0.43e12 if self.capability >= (8, 6) else 0.19e12)
        # Models x.0 before 12.0 run float64 at half speed. Others reach 1/32 or 1/64, and 48 lies between.
        is_data_centre_model = minor == 0 and major < 12
        return {
            "float32": float32,
            "float64": float32 / (2 if is_data_centre_model else 48),
            "tf32": float32,
            "bf16": 2 * float32,
            "fp16": 2 * float32,
            "int8": 8 * float32,
        }

    @property
    def link_rate(self) -> float:
        """The bytes a second to expect between the host and this GPU."""
        known_model = known_gpu(self.model)
        return KNOWN_GPUS[known_model].link_rate if known_model else _DEFAULT_LINK_RATE


def find_cards() -> list[Card]:
    """Return the visible GPUs in torch's order. Without NVML, each counts as empty and idle."""
    cards = [Card(**card._asdict(), free_memory=card.total_memory) for card in cuda.visible_cards()]
    if cards:
        with suppress(pynvml.NVMLError), nvml.session():
            cards = [_with_state(card) for card in cards]
    return cards


def _nvml_handle(card: Card) -> Any:
    """Return NVML's handle for a whole GPU or a MIG slice, or None if it has none."""
    # The UUID is used since NVML numbers GPUs differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
    for prefix in ("GPU", "MIG"):
        if handle := nvml.ask(pynvml.nvmlDeviceGetHandleByUUID, f"{prefix}-{card.uuid}"):
            return handle
    return None


def _with_state(card: Card) -> Card:
    """Return `card` with its free memory, load and availability, as far as NVML reports them."""
    handle = _nvml_handle(card)
    if handle is None:
        return card

    free_memory = card.free_memory
    if memory := nvml.ask(pynvml.nvmlDeviceGetMemoryInfo, handle):
        cached_by_torch = cuda.cached_bytes(card.name) if card.has_context else 0
        free_memory = min(card.total_memory, memory.free + cached_by_torch)

    # Processes are counted, not matched with our id, since in a container NVML gives the host's ids.
    process_count = len(nvml.ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ())
    utilisation = nvml.ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    load = utilisation.gpu if utilisation else None
    if card.has_context and process_count == 1:
        load = 0  # any load is our own, left over from the previous call

    mode = nvml.ask(pynvml.nvmlDeviceGetComputeMode, handle)
    is_exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    is_taken = is_exclusive and process_count > 0 and not card.has_context
    return replace(
        card,
        free_memory=free_memory,
        smi_index=nvml.ask(pynvml.nvmlDeviceGetIndex, handle),
        load=load,
        is_held=is_taken or mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
    )
