"""The memory, cores and devices that a runtime may use, read once, as a machine to plan for."""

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
from blockmm.options import Options
from blockmm.planning.gpus import CONTEXT_SECONDS, usable_gpu_memory
from blockmm.planning.layout import Access
from blockmm.planning.machine import CPU, CUDA, Machine, Processor
from blockmm.product import Product
from blockmm.runtime.device_lane import device_of_lane
from blockmm.runtime.hardware import disks, self_test
from blockmm.runtime.hardware.rate_updates import card_name
from blockmm.runtime.notices import PrecisionNotices
from blockmm.util import host
from blockmm.util.geometry import SIDES, Side
from blockmm.util.units import budget_bytes, format_bytes

_DEFAULT_SHARE = 0.6  # of the memory that is free
_LARGEST_SHARE = 0.95
_SECONDS_WORTH_A_CARD = 1.5  # a further card costs a context and pinned memory
_SHARE_FOR_KEEPING = 0.5  # of a card, whose buffers take some of the rest
_BUSY_LINKS = 4  # that a server can feed at once
_LEAST_MEMORY_TO_MAP = 24_000_000  # for each lane; smaller windows cost more than copying
_LONGEST_MAPPED_SECONDS = 5
_THIN_SIDE = 1024
_LEAST_MEMORY_A_CORE, _LEAST_ENTRIES_A_CORE = 64_000_000, 1 << 24
_MIN_SECONDS_FOR_LANE_PER_CORE = 0.1  # a shorter product would lose more by the search for a second plan
_DEEP = 8192  # beside a product this deep, selecting costs nothing
_ALIKE = 1.15  # cards of one model whose measured rates are this close count as equal


@cache
def explain_running_on_cpu() -> None:
    """Give the notice once a process, since finding the cause takes longer than a small product."""
    if reason := why_gpus_are_unavailable():
        log.warning("this runs on the CPU: %s", reason)
    else:
        log.warning("no GPU was found, so this runs on the CPU")


class Hardware:
    """`described` stands in for this machine. `cores` and `memory` are a Dask worker's own limits."""

    def __init__(
        self,
        options: Options,
        described: Machine | None = None,
        cores: int | None = None,
        memory: int | None = None,
        find_gpus: Callable[[], list[Card]] = find_cards,
    ) -> None:
        self._find_gpus = find_gpus
        self.options, self._described, self._cores = options, described, cores or host.usable_cores()
        self.is_measured = not described and not options.storage_rate  # whether its storage is
        self.notices = PrecisionNotices()
        self._failed: dict[str, str] = {}  # GPUs that were lost, and why
        if described:
            self.host_budget = budget_bytes(options.host_memory, described.host_memory)
            return
        usable = memory or host.usable_memory()
        self._room_for_files = host.usable_memory() if memory else usable
        default, most = (
            (usable, usable) if memory else (int(_DEFAULT_SHARE * usable), int(_LARGEST_SHARE * usable))
        )
        self.host_budget = (
            min(budget_bytes(options.host_memory, usable), most) if options.host_memory else default
        )
        if isinstance(options.host_memory, int) and self.host_budget < options.host_memory:
            log.warning("host_memory is more than this process can have; using %s", format_bytes(most))

    @cached_property
    def _cards(self) -> list[Card]:
        return [] if {*(self.options.devices or ())} == {"cpu"} else self._find_gpus()

    def leave_out(self, faults: Mapping[str, str]) -> None:
        """Keep the devices of lost lanes out of later plans. `faults` has the reason for each lane."""
        self._failed |= {device_of_lane(lane): reason for lane, reason in faults.items()}

    def survey(
        self, product: Product, reserved_bytes: int, to_keep: int = 0
    ) -> tuple[Machine, dict[Side, Access]]:
        """The machine, less the host memory that is reserved, and how it gets at A and B.

        No card is touched, and nothing is written. A sample of an input may be read. Unless devices are
        named, it has enough cards for `to_keep` bytes.
        """
        machine = self._machine(product, reserved_bytes, to_keep)
        if not self.is_measured:
            rate = self.options.storage_rate
            return replace(machine, write_rate=rate or machine.write_rate), dict.fromkeys(SIDES, Access(rate))
        access = self._access(product, machine, is_reread=to_keep > 0)
        return replace(machine, write_rate=disks.write_rate(product.form.destination)), access

    def _machine(self, product: Product, reserved_bytes: int, to_keep: int) -> Machine:
        budget, kernel = max(1, self.host_budget - reserved_bytes), product.kernel
        if machine := self._described:
            asked = self.options.device_memory
            lanes = tuple(
                replace(lane, memory=min(lane.memory, budget_bytes(asked, lane.memory)))
                for lane in machine.lanes
            )
            return replace(machine, lanes=lanes, host_memory=budget)

        names = self.options.devices
        chosen = self._by_name(names, kernel) if names else self._by_default(product, to_keep)
        if chosen == [None] and self._needs_lane_per_core(product, budget):
            chosen *= self._cores
        sharing = Counter(chosen)
        lanes = tuple(
            self._card_lane(card, sharing[card]) if card else self._cpu_lane(sharing[card], budget, kernel)
            for card in chosen
        )
        links = [lane.link_rate for lane in lanes if not lane.traits.shares_host_memory]
        total_link_rate = max(Machine.total_link_rate, _BUSY_LINKS * max(links, default=0))
        return Machine(_evened(lanes), budget, self._cores, reserved_bytes, total_link_rate=total_link_rate)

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
        has_memory = not self.options.device_memory and budget >= self._cores * _LEAST_MEMORY_A_CORE
        return self._cores > 1 and has_memory

    def _needs_lane_per_core(self, product: Product, budget: int) -> bool:
        """Selecting takes one core, as do some kernels' passes, and on one lane the others would wait."""
        rows, columns, depth = map(len, product.region)
        is_small = rows * columns < self._cores * _LEAST_ENTRIES_A_CORE
        if is_small or not self._has_room_for_lane_per_core(budget):
            return False
        lane = self._cpu_lane(1, budget, product.kernel)
        return (product.needs.is_selective and depth <= _DEEP) or product.kernel.unit(
            lane
        ) in product.kernel.traits.units_with_serial_passes

    def _access(self, product: Product, machine: Machine, is_reread: bool) -> dict[Side, Access]:
        stored = {side: stored_source(product.streamed(side)) for side in SIDES}
        nbytes = sum(source.nbytes for source in {*stored.values()})
        # Our own buffers would push larger inputs out of the cache.
        may_stay_cached = nbytes + min(nbytes, self.host_budget) <= self._room_for_files
        may_map = _may_map(product, machine)
        found = {
            source: disks.access(
                source, machine, may_stay_cached=may_stay_cached, may_map=may_map, is_reread=is_reread
            )
            for source in {*stored.values()}
        }
        # What is normalised as it is read is a copy.
        return {
            side: found[source]
            if source is product.streamed(side)
            else found[source]._replace(can_be_mapped=False)
            for side, source in stored.items()
        }

    def _by_name(self, names: tuple[str, ...], kernel: Kernel) -> list[Card | None]:
        named = named_devices(names, self._cards)
        faults = {card.name: fault for card in named if card and (fault := self._fault(card, kernel))}
        usable = [card for card in named if not card or card.name not in faults]
        if not usable:
            reasons = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise DeviceError(f"none of the named devices can be used ({reasons})")
        for name, fault in faults.items():
            log.warning("%s is left out: %s", name, fault)
        return usable

    def _by_default(self, product: Product, to_keep: int) -> list[Card | None]:
        cards, kernel = self._cards, product.kernel
        if not cards:
            explain_running_on_cpu()
            return [None]
        usable = [card for card in cards if not self._fault(card, kernel)]
        for card in cards:
            # On a shared server some GPUs are always taken, which is worth a notice only if none is left.
            is_taken = card.has_kernels and not card.is_usable
            if card not in usable and not (is_taken and usable):
                log.warning("%s is left out: %s", card.name, self._fault(card, kernel))
        if not usable:
            log.warning("no GPU is usable, so this runs on the CPU")
            return [None]
        candidates = [card for card in usable if card.is_idle] or usable

        def rank(card: Card) -> tuple[int, float, int]:
            """Put the least loaded first, then the fastest in this arithmetic, then the roomiest."""
            unit = kernel.unit(self._card_lane(card, 1))
            rate = card.rates.get(unit, card.rates["float32"])
            return (card.load or 0) // 20, -rate, -(card.free_memory >> 28)

        candidates.sort(key=rank)
        lane = self._card_lane(candidates[0], 1)
        rows, columns, depth = map(len, product.region)
        moved = (rows * depth + depth * columns + rows * columns) * kernel.arithmetic.panel_bytes
        seconds = max(kernel.step_seconds(rows, depth, columns, lane), moved / lane.link_rate)
        count = max(seconds / _SECONDS_WORTH_A_CARD, to_keep / (_SHARE_FOR_KEEPING * max(1, lane.memory)))
        return [*candidates[: math.ceil(count)]]

    def _card_lane(self, card: Card, lanes: int) -> Processor:
        free = usable_gpu_memory(card.free_memory) // lanes
        # A share caps the card as a whole, so its lanes divide it.
        asked = budget_bytes(self.options.device_memory, card.total_memory // lanes)
        return Processor(
            card.name,
            card.model,
            CUDA,
            min(free, asked),
            {unit: rate / lanes for unit, rate in _rates(card).items()},
            calibration_cache.recall(card_name(card.uuid)).get("link", card.link_rate) / lanes,
            uuid=card.uuid,
            startup_seconds=0 if card.has_context else CONTEXT_SECONDS / lanes,
            is_busy=card.is_busy,
        )

    def _fault(self, card: Card, kernel: Kernel) -> str | None:
        if card.obstacle:
            return card.obstacle
        if card.forces_tf32 and self_test.needs_ieee(kernel):
            return self_test.FORCES_TF32
        return self._failed.get(card.name) or self_test.known_fault(card.uuid, kernel)

    def _cpu_lane(self, lanes: int, budget: int, kernel: Kernel) -> Processor:
        found = calibrate(self._cores)
        rates = {unit: rate / lanes for unit, rate in found.rates.items()}
        lane = Processor(
            "cpu", "CPU", CPU, min(budget, budget_bytes(self.options.device_memory, budget)), rates
        )
        return replace(
            lane,
            library=found.double_library
            if kernel.unit(lane) in ("float64", "int8")
            else found.single_library,
            max_thin_columns=found.max_thin_columns,
        )


def _may_map(product: Product, machine: Machine) -> bool:
    memory = min(machine.fastest.memory, machine.host_memory // len(machine.lanes))
    if memory < _LEAST_MEMORY_TO_MAP or not all(lane.traits.shares_host_memory for lane in machine.lanes):
        return False
    # A fused tile holds its windows while it is selected from, which may take long if it is large.
    needs = product.needs
    if needs.needs_vectors or (needs.is_selective and min(product.region.box.shape) > _THIN_SIDE):
        return False
    # A planned step takes a second or so. A forced one must not outlast the lease on its window.
    sides = len(product.region.rows), len(product.region.depth), len(product.region.columns)
    rows, depth, columns = map(min, product.forced_tile or (1, 1, 1), sides)
    return product.kernel.step_seconds(rows, depth, columns, machine.fastest) < _LONGEST_MAPPED_SECONDS


def _rates(card: Card) -> dict[str, float]:
    measured = calibration_cache.recall(card_name(card.uuid))
    return {unit: measured.get(unit, rate) for unit, rate in card.rates.items()}


def _evened(lanes: tuple[Processor, ...]) -> tuple[Processor, ...]:
    """Each lane at the rates of the first that is like it, since the rest is noise."""
    firsts = (next(other for other in lanes if _are_alike(lane, other)) for lane in lanes)
    return tuple(
        replace(lane, rates=first.rates, link_rate=first.link_rate)
        for lane, first in zip(lanes, firsts, strict=True)
    )


def _are_alike(lane: Processor, other: Processor) -> bool:
    return lane.model == other.model and all(
        ours <= _ALIKE * theirs and theirs <= _ALIKE * ours
        for ours, theirs in zip(lane.pace, other.pace, strict=True)
    )
