"""Describe a machine as the planner sees it: the sizes of its memories and the rates of its parts.

Work is done by *lanes*. A lane is one pipeline on one device: a GPU, a whole CPU, or some of a CPU's cores.
It computes *tiles* of C = A B, each in *steps* along the summed dimension k. The sums leave in *strips* of
rows, through an *epilogue* that turns them into what is stored. An epilogue that *filters* keeps only the
entries that pass their row's cutoff.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class DeviceTraits:
    """What all devices of one kind, CPUs or CUDA GPUs, have in common.

    Other code asks for the trait that matters to it, and not for the kind, so a new kind of device needs
    only a new instance. Times are in seconds.
    """

    # Whether it computes in host memory. Nothing is then uploaded, and the host budget covers its buffers.
    shares_host_memory: bool
    # Whether its calls do the work and do not queue it, so that all stages take turns on the same cores.
    is_synchronous: bool
    # Whether its products of 16-bit floats can be accumulated in float32.
    sums_16bit_in_float32: bool
    # Every row of a matrix that it multiplies starts at a multiple of so many bytes.
    pitch: int
    # Work that needs temporaries is cut into squares of this side, the least that runs at full speed.
    piece_side: int
    # Every side of an int8 product is a multiple of this.
    int8_granule: int
    # So many entries are still in its cache when a second pass over them starts.
    cached_entries: int
    # A step along k should load about so many bytes. Thinner steps are dominated by their overhead.
    step_bytes: int
    # The time that Python spends on each step.
    step_overhead: float
    # The time that Python spends to schedule, check and hand over each tile.
    tile_overhead: float
    # The time for which storing a chunk occupies a lane's writer in flushes, whatever the chunk's size.
    chunk_seconds: float
    # The share of a tile's time by which one lane may fall behind the others.
    slow_lane_loss: float
    # Thin products fall short of the peak rate, as if each side of the result were this much longer.
    extra_side: int
    # Bytes a second in elementwise passes over its memory.
    memory_rate: float
    # Entries a second that an epilogue examines in one pass.
    scan_rate: float
    # The time in Python and in waits for each pass of a filter over a strip.
    filter_overhead: float
    # The device's time for each entry that passes its row's cutoff.
    candidate_seconds: float
    # The most entries that are filtered at once.
    strip_entries: int


CPU = DeviceTraits(
    shares_host_memory=True,
    is_synchronous=True,
    sums_16bit_in_float32=False,
    pitch=1,
    piece_side=2048,
    int8_granule=1,
    cached_entries=1 << 21,
    step_bytes=128 << 20,
    step_overhead=0.6e-3,
    tile_overhead=1e-3,
    chunk_seconds=6e-3,  # A writer that wakes from a flush must also wait for a core.
    slow_lane_loss=0.1,  # The system spreads another program's load over all the cores.
    extra_side=24,
    memory_rate=30e9,
    scan_rate=3e9,
    filter_overhead=1e-3,
    candidate_seconds=0.4e-6,
    strip_entries=1 << 23,  # So many are still in the cache after they were multiplied.
)
CUDA = DeviceTraits(
    shares_host_memory=False,
    is_synchronous=False,
    sums_16bit_in_float32=True,
    pitch=16,  # Rows that start elsewhere get tensor-core kernels that are two or three times slower.
    piece_side=4096,
    int8_granule=32,
    cached_entries=1 << 62,  # A further launch costs more than the cache would save.
    step_bytes=256 << 20,
    step_overhead=3e-3,
    tile_overhead=3e-3,
    chunk_seconds=1e-3,
    slow_lane_loss=0.5,  # Another program on a shared GPU may take half of its speed.
    extra_side=8,
    memory_rate=600e9,
    scan_rate=1.5e11,
    filter_overhead=1e-3,
    candidate_seconds=3e-9,
    strip_entries=(1 << 31) - 1,  # Beyond this, torch splits its kernels.
)


@dataclass(frozen=True)
class Processor:
    """The device, or the share of a device, on which one lane runs."""

    name: str  # as torch has it: "cpu" or "cuda:3"
    model: str
    traits: DeviceTraits
    memory: int  # the lane's budget, in bytes
    # Operations a second on "float32" and "float64", and on each of "tf32", "bf16", "fp16" and "int8"
    # for which it has faster units.
    rates: Mapping[str, float]
    link_rate: float = float("inf")  # bytes a second between the host and the device, in each direction
    library: str = "torch"  # the one that multiplies
    uuid: str = ""
    startup_seconds: float = 0.0  # to create a GPU's context, if this process has none yet
    max_thin_columns: int = 0  # On a CPU, oneDNN is faster than `library` for up to so many columns.
    is_busy: bool = False  # whether other programs use the GPU, so that its times say little about it

    @property
    def pace(self) -> tuple[float, ...]:
        """All of the lane's rates. Lanes for which these are equal keep in step."""
        return self.link_rate, *self.rates.values()

    def rate(self, unit: str) -> float:
        """Return the operations a second on a unit such as "bf16", or on float32 if there is no such unit."""
        return self.rates.get(unit, self.rates["float32"])


@dataclass(frozen=True)
class Machine:
    """The lanes that a run may use, and the host that feeds them.

    Rates are in bytes a second, and `cost.py` turns them into times. The defaults describe a PCIe server
    with one NVMe disk.
    """

    lanes: tuple[Processor, ...]
    host_memory: int  # the bytes that a plan may use
    cores: int = 16
    reserved_bytes: int = 0  # the rest of the host budget, which is held for other things
    disk_rate: float = 3e9  # for reading an operand that has no rate of its own
    write_rate: float = 3e9
    total_link_rate: float = 48e9  # of all lanes' transfers together
    copy_rate: float = 10e9  # of one thread, within host memory
    total_copy_rate: float = 30e9  # of all threads together
    decode_rate: float = 0.7e9  # of one core

    @cached_property
    def fastest(self) -> Processor:
        """The lane with the highest float32 rate, which stands for all where one has to."""
        return max(self.lanes, key=lambda lane: (lane.rates["float32"], lane.memory))

    @cached_property
    def roomiest(self) -> Processor:
        """The lane with the most memory. Tiles are sized for it, and other lanes may take them in parts."""
        return max(self.lanes, key=lambda lane: lane.memory)

    @cached_property
    def lane_kinds(self) -> list[tuple[Processor, float]]:
        """One lane for each set of rates, with the share of the lanes that have those rates."""
        lane_with_pace = {lane.pace: lane for lane in self.lanes}
        counts = Counter(lane.pace for lane in self.lanes)
        return [(lane, counts[pace] / len(self.lanes)) for pace, lane in lane_with_pace.items()]

    @cached_property
    def is_synchronous(self) -> bool:
        """Whether most of the work is done by the same cores that read and write, as it is on a CPU."""
        return self.fastest.traits.is_synchronous

    @cached_property
    def threads_per_lane(self) -> int:
        return max(1, self.cores // len(self.lanes))

    @cached_property
    def startup_seconds(self) -> float:
        """The time until the last lane is ready, since a process creates one GPU context at a time."""
        return sum(lane.startup_seconds for lane in self.lanes)

    def has_own_budget(self, lane: Processor) -> bool:
        """Return whether a lane is limited by `device_memory`, and not only by the host's budget.

        A GPU always is. A CPU lane has all of the host's budget as its `memory`, unless it was given less.
        """
        return not lane.traits.shares_host_memory or lane.memory < self.host_memory

    def with_host_memory(self, nbytes: int) -> "Machine":
        """Return this machine with another host budget, which is also that of its CPU lanes."""
        lanes = tuple(
            replace(lane, memory=nbytes) if lane.traits.shares_host_memory else lane for lane in self.lanes
        )
        return replace(self, host_memory=nbytes, lanes=lanes)

    def with_lane_per_core(self) -> "Machine":
        """Divide this machine's only lane, which is its CPU, into lanes of one thread each."""
        (whole,) = self.lanes
        rates = {unit: rate / self.cores for unit, rate in whole.rates.items()}
        return replace(self, lanes=(replace(whole, rates=rates),) * self.cores)
