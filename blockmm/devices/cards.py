"""Which cards there are and how busy, found through NVML so that no context is left on any."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

import pynvml

from blockmm.devices import cuda, nvml
from blockmm.planning.machine import CARDS, attainable, known_card, usable_card_memory
from blockmm.util.units import format_bytes

_NEARLY_FULL_BYTES = 200_000_000
_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_IDLE_LOAD = 10
_IDLE_MEMORY_SHARE = 0.2


@dataclass(frozen=True)
class Card:
    name: str  # torch's
    model: str
    uuid: str
    capability: tuple[int, int]
    multiprocessors: int
    total_memory: int
    has_context: bool  # of this process
    has_kernels: bool  # whether this build of torch has code that runs on it
    free_memory: int  # with what torch has cached in this process
    smi_index: int | None = None
    load: int | None = None  # per cent
    is_held: bool = False  # exclusively, by another process

    @property
    def obstacle(self) -> str | None:
        """The reason why no run can use this GPU now, if there is one."""
        if not self.has_kernels:
            return cuda.NO_KERNELS
        if self.is_held:
            return "another process holds it exclusively"
        if usable_card_memory(self.free_memory) < _NEARLY_FULL_BYTES:
            return f"it has only {format_bytes(self.free_memory)} free"
        return None

    @property
    def is_usable(self) -> bool:
        return self.obstacle is None

    @property
    def is_busy(self) -> bool:
        return (self.load or 0) > _IDLE_LOAD

    @property
    def is_idle(self) -> bool:
        taken = 1 - self.free_memory / self.total_memory
        return self.is_usable and not self.is_busy and taken <= _IDLE_MEMORY_SHARE

    @property
    def reduced_units(self) -> tuple[str, ...]:
        """By capability: `is_bf16_supported` would count emulation."""
        if self.capability < (8, 0):
            return ("fp16",) if self.capability >= (7, 0) else ()
        return ("bf16", "fp16") if os.environ.get(_TF32_OVERRIDE) == "0" else ("tf32", "bf16", "fp16")

    @property
    def forces_tf32(self) -> bool:
        """The variable acts beneath torch, and a small trial product need not reveal it."""
        return self.capability >= (8, 0) and os.environ.get(_TF32_OVERRIDE, "") not in ("", "0")

    @property
    def rates(self) -> dict[str, float]:
        """From the vendor's where known, and otherwise from the number of multiprocessors."""
        single = self.multiprocessors * (0.43e12 if self.capability >= (8, 6) else 0.19e12)
        double = single / (2 if self.capability[1] == 0 and self.capability[0] < 12 else 48)
        rates = {"float32": single, "float64": double, "tf32": single, "bf16": 2 * single, "fp16": 2 * single}
        rates["int8"] = 8 * single
        rates = CARDS[known].rates if (known := known_card(self.model)) else attainable(rates)
        units = "float32", "float64", *self.reduced_units, *(["int8"] if self.capability >= (7, 5) else [])
        return {unit: rates[unit] for unit in units if unit in rates}

    @property
    def link_rate(self) -> float:
        return CARDS[known].link_rate if (known := known_card(self.model)) else 12e9


def find_cards() -> list[Card]:
    """The visible cards in torch's order. Without NVML, each counts as empty and idle."""
    cards = [Card(**card._asdict(), free_memory=card.total_memory) for card in cuda.visible_cards()]
    if cards:
        with suppress(pynvml.NVMLError), nvml.session():
            cards = [_with_state(card) for card in cards]
    return cards


def _with_state(card: Card) -> Card:
    # NVML numbers cards differently from CUDA, and knows nothing of CUDA_VISIBLE_DEVICES.
    handles = (nvml.ask(pynvml.nvmlDeviceGetHandleByUUID, f"{kind}-{card.uuid}") for kind in ("GPU", "MIG"))
    if (handle := next(filter(None, handles), None)) is None:
        return card
    memory = nvml.ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    use = nvml.ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    mode = nvml.ask(pynvml.nvmlDeviceGetComputeMode, handle)
    cached = cuda.cached_bytes(card.name) if card.has_context else 0
    # Counted and not matched: in a container, NVML gives the host's process numbers.
    users = len(nvml.ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ())
    is_ours_alone = card.has_context and users == 1
    is_exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return replace(
        card,
        free_memory=min(card.total_memory, memory.free + cached) if memory else card.free_memory,
        smi_index=nvml.ask(pynvml.nvmlDeviceGetIndex, handle),
        # A load that is ours alone is left over from the previous call.
        load=0 if is_ours_alone else use.gpu if use else None,
        is_held=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
        or (is_exclusive and users > 0 and not card.has_context),
    )
