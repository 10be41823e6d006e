"""Choose the memory, cores and devices that a product may use, and describe them to the planner.

A *lane* is one pipeline of uploads, products and downloads, which a `Processor` describes. A device may have
several. A lane holds a *tile* of C, and in each *step* multiplies a *panel* of A by one of B with the
product's *kernel*. A *unit* is a kind of arithmetic hardware, such as "bf16", and a GPU's *link* is its
connection to the host. To *select* is to keep only some entries of C. The limits below are heuristics.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property

from blockmm.devices import calibration_cache
from blockmm.devices.cards import Card, find_cards
from blockmm.devices.diagnosis import why_gpus_are_unavailable
from blockmm.devices.naming import named_devices
from blockmm.errors import DeviceError, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.calibration import calibrate
from blockmm.matrix.queries import stored_source
from blockmm.matrix.source import Source
from blockmm.options import Options
from blockmm.planning.gpus import CONTEXT_SECONDS, usable_gpu_memory
from blockmm.planning.layout import Access
from blockmm.planning.machine import CPU, CUDA, Machine, Processor
from blockmm.product import Product
from blockmm.runtime.address_space import require_address_space
from blockmm.runtime.device_lane import device_of_lane
from blockmm.runtime.hardware import disks, self_test
from blockmm.runtime.hardware.rate_updates import gpu_cache_key
from blockmm.runtime.notices import PrecisionNotices
from blockmm.util import host
from blockmm.util.geometry import SIDES, Side
from blockmm.util.units import budget_bytes, format_bytes

# The host budget by default, and at most, as shares of the memory that is free.
_DEFAULT_SHARE = 0.6
_LARGEST_SHARE = 0.95

_MIN_SECONDS_PER_GPU = 1.5  # A further GPU costs a context and pinned memory.
_SHARE_FOR_KEEPING = 0.5  # of a GPU's memory, since its buffers take some of the rest
_BUSY_LINKS = 4  # that a server can feed at once
_ALIKE_RATIO = 1.15  # GPUs of one model whose measured rates are this close count as equal.

_MIN_MEMORY_TO_MAP = 24_000_000  # for each lane, since smaller windows on a file cost more than copying
_LONGEST_MAPPED_SECONDS = 5  # for one step, which holds its windows meanwhile
_THIN_SIDE = 1024  # A C whose shorter side is at most this is selected from quickly.

# The CPU is divided into a lane for each core only if each has this much memory and this many entries of C.
_MIN_MEMORY_PER_CORE = 64_000_000
_MIN_ENTRIES_PER_CORE = 1 << 24
_MIN_SELECTED_ENTRIES_PER_CORE = 1 << 20  # Selecting takes most of a small search's time, so fewer do.
_MIN_SECONDS_FOR_LANE_PER_CORE = 0.1  # A shorter product would lose more by the search for a second plan.
_DEPTH_THAT_HIDES_SELECTING = 8192  # Beside a deeper product, selecting costs next to nothing.
_WIDTH_THAT_HIDES_GATHERING = 4096  # of the result, beyond which gathering an entry costs next to nothing
_MIN_GATHERED_BYTES = 32_000_000  # below which more lanes cost more to start than they save


@cache
def explain_running_on_cpu() -> None:
    """Give the notice once a process, since finding the cause takes longer than a small product."""
    if reason := why_gpus_are_unavailable():
        log.warning("this runs on the CPU: %s", reason)
    else:
        log.warning("no GPU was found, so this runs on the CPU")


class Hardware:
    """What one runtime knows of its machine.

    It reads the free memory and the GPUs once, so that all of a call's plans start from the same figures.
    In its lists of devices, None stands for the CPU.
    """

    def __init__(
        self,
        options: Options,
        described: Machine | None = None,
        cores: int | None = None,
        memory: int | None = None,
        find_gpus: Callable[[], list[Card]] = find_cards,
    ) -> None:
        """`described` stands in for this machine. A Dask worker passes its own limits as the other three."""
        self.options = options
        self.measures_storage = not described and not options.storage_rate
        self.notices = PrecisionNotices()
        self._described = described
        self._cores = cores or host.usable_cores()
        self._find_gpus = find_gpus
        self._view_rates: dict[object, float | None] = {}  # by the views' identities
        self._lost_gpus: dict[str, str] = {}  # with the reason for each
        self._gpu_memory_divisor = 1
        if described:
            self.host_budget = budget_bytes(options.host_memory, described.host_memory)
        else:
            require_address_space()  # Even planning may multiply, to measure the processor.
            self._free_memory = host.usable_memory()
            self.host_budget = _host_budget(options, self._free_memory, memory)

    @cached_property
    def _gpus(self) -> list[Card]:
        is_cpu_only = set(self.options.devices or ()) == {"cpu"}
        return [] if is_cpu_only else self._find_gpus()

    @property
    def has_gpus(self) -> bool:
        """Whether a product may run on a GPU here."""
        if self._described:
            return not all(lane.traits.shares_host_memory for lane in self._described.lanes)
        return any(gpu.is_usable and gpu.name not in self._lost_gpus for gpu in self._gpus)

    def fitted(self, product: Product) -> Product:
        """Return a product with its work divided between the host and the devices as suits this machine."""
        return product if self.has_gpus else product.for_cpus()

    def with_half_of_each_gpu(self) -> "Hardware":
        """Return this machine for one of two plans whose buffers are on the GPUs at the same time."""
        half = copy.copy(self)
        half._gpu_memory_divisor *= 2
        return half

    def leave_out(self, faults: Mapping[str, str]) -> None:
        """Keep the devices of lost lanes out of later plans. `faults` has the reason for each lane."""
        self._lost_gpus |= {device_of_lane(lane): reason for lane, reason in faults.items()}

    def describe_for(
        self, product: Product, reserved_bytes: int, bytes_to_keep: int = 0
    ) -> tuple[Machine, dict[Side, Access]]:
        """Return the machine for a product, less the reserved host memory, and how it reads A and B.

        No GPU is touched, and nothing is written, but a sample of an input may be read. Unless devices are
        named, the machine has enough GPUs for `bytes_to_keep` to stay on them between passes.
        """
        machine = self._machine(product, reserved_bytes, bytes_to_keep)
        if not self.measures_storage:
            rate = self.options.storage_rate
            return replace(machine, write_rate=rate or machine.write_rate), dict.fromkeys(SIDES, Access(rate))
        access = self._access(product, machine, is_reread=bytes_to_keep > 0)
        return replace(machine, write_rate=disks.write_rate(product.form.destination)), access

    def view_rate(self, view: Source, machine: Machine) -> float | None:
        """Return the bytes a second at which a view is decoded, if that can be measured, by one probe."""
        if self.measures_storage and view.identity not in self._view_rates:
            self._view_rates[view.identity] = disks.view_rate(view, machine)
        return self._view_rates.get(view.identity)

    def _machine(self, product: Product, reserved_bytes: int, bytes_to_keep: int) -> Machine:
        """Choose the devices, and describe a lane for each time that one is listed."""
        budget = max(1, self.host_budget - reserved_bytes)
        if self._described:
            lanes = tuple(
                replace(lane, memory=min(lane.memory, budget_bytes(self.options.device_memory, lane.memory)))
                for lane in self._described.lanes
            )
            return replace(self._described, lanes=lanes, host_memory=budget)

        if self.options.devices:
            devices = self._named_devices(self.options.devices, product.kernel)
        else:
            devices = self._default_devices(product, bytes_to_keep)
        if devices == [None] and self._needs_lane_per_core(product, budget):
            devices *= self._cores
        lane_counts = Counter(devices)
        lanes = tuple(
            self._gpu_lane(gpu, lane_counts[gpu])
            if gpu
            else self._cpu_lane(lane_counts[None], budget, product.kernel)
            for gpu in devices
        )
        link_rates = [lane.link_rate for lane in lanes if not lane.traits.shares_host_memory]
        total_link_rate = max(Machine.total_link_rate, _BUSY_LINKS * max(link_rates, default=0))
        lanes = _with_noise_removed(lanes)
        return Machine(lanes, budget, self._cores, reserved_bytes, total_link_rate=total_link_rate)

    def ways_to_divide(self, machine: Machine, product: Product) -> list[Machine]:
        """Return `machine` and, if it is one CPU lane, the same with a lane for each core.

        The threads of one lane all stand still while it maps or copies a panel, or while a writer takes one
        core. Lanes of one thread do not, but each needs its own tile. So the planner compares the two.
        """
        is_one_cpu = len(machine.lanes) == 1 and machine.fastest.traits == CPU
        if not is_one_cpu or product.forced_tile or not self._has_room_for_lane_per_core(machine.host_memory):
            return [machine]
        rows, columns, depth = map(len, product.region)
        seconds = product.kernel.step_seconds(rows, depth, columns, machine.fastest)
        if seconds < _MIN_SECONDS_FOR_LANE_PER_CORE:
            return [machine]
        return [machine, machine.with_lane_per_core()]

    def _has_room_for_lane_per_core(self, budget: int) -> bool:
        """Tell whether the budget suffices. A user's `device_memory` keeps the CPU to one lane."""
        has_memory = not self.options.device_memory and budget >= self._cores * _MIN_MEMORY_PER_CORE
        return self._cores > 1 and has_memory

    def _needs_lane_per_core(self, product: Product, budget: int) -> bool:
        """Tell whether much of the work takes only one core, for which one lane's others would wait.

        That is so of selecting, and of the elementwise work that some kernels do beside their products. It is
        also so of gathering a large subset, since the readers that do it would compete with the lane's
        waiting threads, since those spin.
        """
        if not self._has_room_for_lane_per_core(budget):
            return False
        rows, columns, depth = map(len, product.region)
        gathered_bytes = sum(each.view.nbytes for each in (product.a, product.b) if not each.selection.box)
        is_thin = min(rows, columns) <= _WIDTH_THAT_HIDES_GATHERING
        if gathered_bytes >= _MIN_GATHERED_BYTES and is_thin and not product.forced_tile:
            return True
        entries_per_core = rows * columns / self._cores
        selects_much = product.needs.is_selective and depth <= _DEPTH_THAT_HIDES_SELECTING
        if selects_much and entries_per_core >= _MIN_SELECTED_ENTRIES_PER_CORE:
            return True
        if entries_per_core < _MIN_ENTRIES_PER_CORE:
            return False
        kernel = product.kernel
        unit = kernel.unit(self._cpu_lane(1, budget, kernel))
        return unit in kernel.traits.units_with_serial_passes

    def _access(self, product: Product, machine: Machine, is_reread: bool) -> dict[Side, Access]:
        """Find out how fast each operand is read, and whether it can be mapped from the page cache.

        `is_reread` says that the matrix will be read many times, as an iterative solver reads it.
        """
        stored = {side: stored_source(product.streamed(side)) for side in SIDES}
        sources = set(stored.values())
        nbytes = sum(source.nbytes for source in sources)
        # Our own buffers would push larger inputs out of the page cache.
        # The buffers are taken to be as large as the inputs, up to the budget.
        may_stay_cached = nbytes + min(nbytes, self.host_budget) <= self._free_memory
        may_map = _may_map(product, machine)
        by_source = {
            source: disks.access(
                source, machine, may_stay_cached=may_stay_cached, may_map=may_map, is_reread=is_reread
            )
            for source in sources
        }
        by_side = {side: by_source[source] for side, source in stored.items()}
        for side, source in stored.items():
            if source is not product.streamed(side):  # What is transformed as it is read must be copied.
                by_side[side] = by_side[side]._replace(can_be_mapped=False)
        return by_side

    def _named_devices(self, names: tuple[str, ...], kernel: Kernel) -> list[Card | None]:
        """Return those of the user's devices that can be used, and say why the others cannot."""
        named = named_devices(names, self._gpus)
        faults = {gpu.name: fault for gpu in named if gpu and (fault := self._fault(gpu, kernel))}
        usable = [gpu for gpu in named if not gpu or gpu.name not in faults]
        if not usable:
            reasons = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise DeviceError(f"none of the named devices can be used ({reasons})")
        for name, fault in faults.items():
            log.warning("%s is left out: %s", name, fault)
        return usable

    def _default_devices(self, product: Product, bytes_to_keep: int) -> list[Card | None]:
        """Return as many of the best GPUs as the product is worth, idle ones if there are any, or the CPU."""
        kernel = product.kernel
        usable = self._usable_gpus(kernel)
        if not usable:
            return [None]

        def rank(gpu: Card) -> tuple[int, float, int]:
            """Put the least loaded first, then the fastest in this arithmetic, then the roomiest."""
            unit = kernel.unit(self._gpu_lane(gpu, 1))
            rate = gpu.rates.get(unit, gpu.rates["float32"])
            # Load and memory are rounded, to 20% and 256 MiB, so that small changes keep the order.
            return (gpu.load or 0) // 20, -rate, -(gpu.free_memory >> 28)

        candidates = sorted([gpu for gpu in usable if gpu.is_idle] or usable, key=rank)
        lane = self._gpu_lane(candidates[0], 1)
        rows, columns, depth = map(len, product.region)
        bytes_moved = (rows * depth + depth * columns + rows * columns) * kernel.arithmetic.panel_bytes
        seconds_on_one = max(kernel.step_seconds(rows, depth, columns, lane), bytes_moved / lane.link_rate)
        # There is a GPU for each `_MIN_SECONDS_PER_GPU` of work, or as many as it takes to keep the matrix.
        count_for_speed = seconds_on_one / _MIN_SECONDS_PER_GPU
        count_for_keeping = bytes_to_keep / (_SHARE_FOR_KEEPING * max(1, lane.memory))
        return [*candidates[: math.ceil(max(count_for_speed, count_for_keeping))]]

    def _usable_gpus(self, kernel: Kernel) -> list[Card]:
        """Return the GPUs that can run a kernel, and tell the user of the others, or that there are none."""
        if not self._gpus:
            explain_running_on_cpu()
            return []
        usable = [gpu for gpu in self._gpus if not self._fault(gpu, kernel)]
        for gpu in self._gpus:
            # On a shared server some GPUs are always taken, which is worth a notice only if none is left.
            is_taken = gpu.has_kernels and not gpu.is_usable
            if gpu not in usable and not (is_taken and usable):
                log.warning("%s is left out: %s", gpu.name, self._fault(gpu, kernel))
        if not usable:
            log.warning("no GPU is usable, so this runs on the CPU")
        return usable

    def _fault(self, gpu: Card, kernel: Kernel) -> str | None:
        """Return the reason why a GPU cannot run a kernel, if one is known."""
        if gpu.obstacle:
            return gpu.obstacle
        if gpu.forces_tf32 and self_test.needs_ieee(kernel):
            return self_test.FORCES_TF32
        return self._lost_gpus.get(gpu.name) or self_test.known_fault(gpu.uuid, kernel)

    def _gpu_lane(self, gpu: Card, lane_count: int) -> Processor:
        """Describe one of the `lane_count` lanes that share a GPU, at measured rates where there are any."""
        free = usable_gpu_memory(gpu.free_memory) // lane_count
        # A budget that is given as a share caps the GPU as a whole, so its lanes divide it.
        asked = budget_bytes(self.options.device_memory, gpu.total_memory // lane_count)
        measured = calibration_cache.recall(gpu_cache_key(gpu.uuid))
        return Processor(
            gpu.name,
            gpu.model,
            CUDA,
            memory=min(free, asked) // self._gpu_memory_divisor,
            rates={unit: measured.get(unit, rate) / lane_count for unit, rate in gpu.rates.items()},
            link_rate=measured.get("link", gpu.link_rate) / lane_count,
            uuid=gpu.uuid,
            startup_seconds=0 if gpu.has_context else CONTEXT_SECONDS / lane_count,
            is_busy=gpu.is_busy,
        )

    def _cpu_lane(self, lane_count: int, budget: int, kernel: Kernel) -> Processor:
        """Describe one of the `lane_count` lanes that share the CPU, with the best library for a kernel."""
        calibration = calibrate(self._cores)
        rates = {unit: rate / lane_count for unit, rate in calibration.rates.items()}
        memory = min(budget, budget_bytes(self.options.device_memory, budget))
        lane = Processor("cpu", "CPU", CPU, memory, rates, max_thin_columns=calibration.max_thin_columns)
        # The calibration finds the faster library for float32 and for float64. A kernel that builds wider
        # sums from int8 takes the latter.
        is_single = kernel.arithmetic.accumulator_dtype == "float32"
        uses_doubles = kernel.unit(lane) in ("float64", "int8") and not is_single
        return replace(
            lane, library=calibration.double_library if uses_doubles else calibration.single_library
        )


def _host_budget(options: Options, free_memory: int, own_limit: int | None) -> int:
    """Return the bytes of host memory to plan with. A Dask worker's `own_limit` has its margin already."""
    default = own_limit or int(_DEFAULT_SHARE * free_memory)
    largest = own_limit or int(_LARGEST_SHARE * free_memory)
    if not options.host_memory:
        return default
    if isinstance(options.host_memory, int) and options.host_memory > largest:
        log.warning("host_memory is more than this process can have; using %s", format_bytes(largest))
    return min(budget_bytes(options.host_memory, own_limit or free_memory), largest)


def _may_map(product: Product, machine: Machine) -> bool:
    """Tell whether lanes may multiply panels through windows on cached files, instead of copying them.

    A window is held under a lease on its file, which the system breaks if it is not given back in time.

    A *window* is a part of a file that is mapped into memory.
    """
    memory = min(machine.fastest.memory, machine.host_memory // len(machine.lanes))
    if memory < _MIN_MEMORY_TO_MAP or not all(lane.traits.shares_host_memory for lane in machine.lanes):
        return False
    # A tile that is rescored or selected from may hold its windows meanwhile, for long if it is large.
    needs = product.needs
    if needs.needs_vectors or (needs.is_selective and min(product.region.box.shape) > _THIN_SIDE):
        return False
    # A planned step takes a second or so. A forced one must not outlast the lease on its window.
    sides = len(product.region.rows), len(product.region.depth), len(product.region.columns)
    rows, depth, columns = map(min, product.forced_tile or (1, 1, 1), sides)
    return product.kernel.step_seconds(rows, depth, columns, machine.fastest) < _LONGEST_MAPPED_SECONDS


def _with_noise_removed(lanes: tuple[Processor, ...]) -> tuple[Processor, ...]:
    """Give each lane the rates of the first that is like it, so that the planner treats them as equal."""
    evened = []
    for lane in lanes:
        first = next(other for other in lanes if _are_alike(lane, other))
        evened.append(replace(lane, rates=first.rates, link_rate=first.link_rate))
    return tuple(evened)


def _are_alike(lane: Processor, other: Processor) -> bool:
    """Tell whether two lanes are of one model, and all their rates (their `pace`) are close."""
    return lane.model == other.model and all(
        ours <= _ALIKE_RATIO * theirs and theirs <= _ALIKE_RATIO * ours
        for ours, theirs in zip(lane.pace, other.pace, strict=True)
    )
