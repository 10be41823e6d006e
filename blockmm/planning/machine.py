"""A machine as the planner sees it: sizes and rates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from blockmm.errors import InputError, quoted

GB = 10**9
CONTEXT_SECONDS = 0.5  # reports give 0.3 to 0.8, and a process makes one at a time


@dataclass(frozen=True)
class Traits:
    """What a kind of device is like."""

    shares_host_memory: bool  # so that nothing is uploaded, and its buffers come out of the host budget
    is_synchronous: bool  # so that staging, multiplying and reading take turns on the same cores
    sums_halves: bool  # whether its 16-bit products can be summed in float32
    pitch: int  # bytes; every row of a matrix that it multiplies starts at a multiple of this
    piece: int  # work that needs temporaries goes in squares of this side, the least that runs at full speed
    int8_granule: int  # every side of an int8 product is a multiple of this
    cached_entries: int  # that are still at hand for a second pass
    step_bytes: int  # thinner steps drown in overhead
    step_overhead: float  # seconds of Python for each step
    tile_overhead: float  # and to deal, check and hand over a tile
    chunk_seconds: float  # that storing a chunk takes of a lane's writer beyond its bytes, in flushes
    slow_lane_loss: float  # the share of a tile's time by which one lane may fall behind the others
    edge: int  # thin products fall short of the peak rate, as if each side were this much longer
    memory_rate: float  # bytes a second in passes over its memory
    scan_rate: float  # entries a second that a selection looks at
    filter_overhead: float  # seconds of Python and of waits, for each pass of a selection over a strip
    candidate_seconds: float  # of the device's, for each entry that beats its row's best so far
    strip_entries: int  # that are selected from at once, at most


CPU = Traits(
    shares_host_memory=True,
    is_synchronous=True,
    sums_halves=False,
    pitch=1,
    piece=2048,
    int8_granule=1,
    cached_entries=1 << 21,
    step_bytes=128 << 20,
    step_overhead=0.6e-3,
    tile_overhead=1e-3,
    chunk_seconds=6e-3,  # a writer that wakes from a flush must also wait for a core
    slow_lane_loss=0.1,  # the system spreads a neighbour's load over all the cores
    edge=24,
    memory_rate=30e9,
    scan_rate=3e9,
    filter_overhead=1e-3,
    candidate_seconds=0.6e-6,
    strip_entries=1 << 23,  # so that they are still in the cache
)
CUDA = Traits(
    shares_host_memory=False,
    is_synchronous=False,
    sums_halves=True,
    pitch=16,  # rows that start elsewhere get tensor-core kernels two or three times slower
    piece=4096,
    int8_granule=32,
    cached_entries=1 << 62,  # a launch costs more than a cache would save
    step_bytes=256 << 20,
    step_overhead=3e-3,
    tile_overhead=3e-3,
    chunk_seconds=1e-3,
    slow_lane_loss=0.5,  # a neighbour on a shared card may take half of its speed
    edge=8,
    memory_rate=600e9,
    scan_rate=1.5e11,
    filter_overhead=1e-3,
    candidate_seconds=3e-9,
    strip_entries=(1 << 31) - 1,  # beyond which torch splits its kernels
)


@dataclass(frozen=True)
class Processor:
    """The device beneath one lane."""

    name: str  # torch's: "cpu" or "cuda:3"
    model: str
    traits: Traits
    memory: int  # the lane's budget
    # Operations a second on "float32" and "float64", and on each of "tf32", "bf16", "fp16" and "int8"
    # for which it has faster units.
    rates: Mapping[str, float]
    link_rate: float = float("inf")
    library: str = "torch"
    uuid: str = ""
    startup_seconds: float = 0.0
    max_thin_columns: int = 0  # on a CPU, oneDNN is faster than `library` for up to so many columns
    is_busy: bool = False  # whether others are using a GPU, so that its times say little about it

    @property
    def pace(self) -> tuple[float, ...]:
        """Equal for lanes that keep in step."""
        return self.link_rate, *self.rates.values()

    def rate(self, unit: str) -> float:
        return self.rates.get(unit, self.rates["float32"])


@dataclass(frozen=True)
class Machine:
    """Rates are in bytes a second. The defaults describe a PCIe server with one NVMe disk."""

    lanes: tuple[Processor, ...]
    host_memory: int
    cores: int = 16
    reserved_bytes: int = 0  # taken from the host budget before `host_memory`
    disk_rate: float = 3e9  # for an operand that has no rate of its own
    write_rate: float = 3e9
    total_link_rate: float = 48e9
    copy_rate: float = 10e9
    total_copy_rate: float = 30e9
    decode_rate: float = 0.7e9  # for each core

    @cached_property
    def fastest(self) -> Processor:
        return max(self.lanes, key=lambda lane: (lane.rates["float32"], lane.memory))

    @property
    def threads_per_lane(self) -> int:
        return max(1, self.cores // len(self.lanes))

    def with_lane_per_core(self) -> "Machine":
        """Divide this machine's only lane, which is its CPU, into lanes of one thread each."""
        (whole,) = self.lanes
        rates = {unit: rate / self.cores for unit, rate in whole.rates.items()}
        return replace(self, lanes=(replace(whole, rates=rates),) * self.cores)

    @property
    def lane_copy_rate(self) -> float:
        """Of host copies, while every lane is at them."""
        return min(self.copy_rate * self.threads_per_lane, self.total_copy_rate / len(self.lanes))


def attainable(peaks: Mapping[str, float]) -> dict[str, float]:
    """Real products reach 65 to 80% of a vendor's figure, and more on the few float64 units."""
    return {unit: peak * (0.9 if unit == "float64" else 0.72) for unit, peak in peaks.items()}


@dataclass(frozen=True)
class Card:
    memory: int
    link_rate: float
    teraflops: Mapping[str, float]

    @property
    def rates(self) -> dict[str, float]:
        return attainable({unit: rate * 1e12 for unit, rate in self.teraflops.items()})


def _ampere(float32: float, float64: float, tf32: float, half: float, int8: float) -> dict[str, float]:
    return {"float32": float32, "float64": float64, "tf32": tf32, "bf16": half, "fp16": half, "int8": int8}


# Vendors' dense rates. Links are taken at what a card gets among busy neighbours.
CARDS = {
    "GTX1080Ti": Card(11 * GB, 6e9, {"float32": 11.3, "float64": 0.35}),
    "RTX2080Ti": Card(11 * GB, 6e9, {"float32": 13.4, "float64": 0.42, "fp16": 53.8, "int8": 215}),
    "RTX3080": Card(10 * GB, 12e9, _ampere(29.8, 0.47, 29.8, 59.5, 238)),
    "A100": Card(80 * GB, 24e9, _ampere(19.5, 19.5, 156, 312, 624)),
    "H100": Card(80 * GB, 50e9, _ampere(67, 67, 495, 989, 1979)),
}


def known_card(model: str) -> str | None:
    """The entry of `CARDS` for a name such as "NVIDIA GeForce RTX 3080"."""
    squeezed = model.replace(" ", "").lower()
    return next((name for name in CARDS if re.search(name.lower() + r"(?!\d$|\d\D)", squeezed)), None)


def usable_card_memory(free: int) -> int:
    """What is left of a card's free memory after a context, cuBLAS and a margin for neighbours."""
    return max(0, free - 400_000_000 - free // 25)


def describe_machine(description: str) -> Machine:
    """A machine such as "10xRTX3080", with 64 GB of host memory."""
    match = re.fullmatch(r"(?:([1-9]\d{0,3})\s*[x×]\s*)?(.+)", str(description).strip())
    name = known_card(match[2]) if match else None
    if match is None or name is None:
        raise InputError(
            f"unknown machine {quoted(str(description))}: write it as '10xRTX3080', "
            f"with one of {', '.join(CARDS)}"
        )
    card = CARDS[name]
    memory = usable_card_memory(card.memory)
    lanes = tuple(
        Processor(
            f"cuda:{index}", name, CUDA, memory, card.rates, card.link_rate, startup_seconds=CONTEXT_SECONDS
        )
        for index in range(int(match[1] or 1))
    )
    return Machine(lanes, host_memory=64 * GB, total_link_rate=4 * card.link_rate)
