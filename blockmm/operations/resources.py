"""Turn the options `devices`, `device_memory` and `host_memory` into a machine to plan for."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from blockmm.devices import host
from blockmm.devices.cards import Card, find_cards
from blockmm.devices.naming import Devices, named_devices
from blockmm.errors import BudgetError, DeviceError, log
from blockmm.kernels.base import Kernel
from blockmm.kernels.calibration import calibrate
from blockmm.operations import selftest
from blockmm.planning.machine import CONTEXT_SECONDS, Machine, Processor, describe_machine, usable_card_memory
from blockmm.scheduler.job import Job
from blockmm.units import Budget, budget_bytes, format_bytes, parse_budget

_DEFAULT_SHARE = 0.6  # of the memory that is free
_SECONDS_WORTH_A_CARD = 1.5  # a further card costs a context and pinned memory


@dataclass(frozen=True)
class Resources:
    devices: Devices | None = None
    device_memory: Budget | None = None
    host_memory: Budget | None = None
    imagined_machine: str | None = None
    # A Dask worker's own limits.
    cores: int | None = None
    usable_memory: int | None = None
    failed: Mapping[str, str] = field(default_factory=dict)  # cards that did not start in this call, and why

    def __post_init__(self) -> None:
        for option in ("device_memory", "host_memory"):
            if (budget := getattr(self, option)) is not None:
                object.__setattr__(self, option, parse_budget(budget, option))

    def host_budget(self) -> int:
        usable = self.usable_memory or host.usable_memory()
        if self.imagined_machine:
            return _bytes(self.host_memory, describe_machine(self.imagined_machine).host_memory)
        if self.host_memory is None:
            return usable if self.usable_memory else int(_DEFAULT_SHARE * usable)
        return min(_bytes(self.host_memory, usable), int(usable * (1 if self.usable_memory else 0.95)))

    def machine(self, job: Job, reserved_bytes: int) -> Machine:
        """The machine for a job, less the host memory that is reserved. No card is touched."""
        budget = self.host_budget()
        if isinstance(self.host_memory, int) and budget < self.host_memory:
            log.warning("host_memory is more than this process can have; using %s", format_bytes(budget))
        if reserved_bytes >= budget:
            raise BudgetError(
                f"host_memory is {format_bytes(budget)}, but {format_bytes(reserved_bytes)} must be held "
                "in memory throughout: give an out path for the result, or raise host_memory"
            )
        budget -= reserved_bytes
        if self.imagined_machine:
            machine = describe_machine(self.imagined_machine)
            lanes = tuple(
                replace(lane, memory=min(lane.memory, _bytes(self.device_memory, lane.memory)))
                for lane in machine.lanes
            )
            return replace(machine, lanes=lanes, host_memory=budget)

        cores = self.cores or host.usable_cores()
        chosen = self._by_default(job) if self.devices is None else self._by_name(job.kernel)
        sharing = Counter(chosen)
        lanes = tuple(
            self._card_lane(card, sharing[card])
            if card
            else self._cpu_lane(cores, sharing[card], budget, job.kernel)
            for card in chosen
        )
        return Machine(lanes, budget, cores, reserved_bytes)

    def _by_name(self, kernel: Kernel) -> list[Card | None]:
        assert self.devices is not None
        named = named_devices(self.devices)
        faults = {card.name: fault for card in named if card and (fault := self._fault(card, kernel))}
        usable = [card for card in named if not card or card.name not in faults]
        if not usable:
            reasons = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise DeviceError(f"none of the named devices can be used ({reasons})")
        for name, fault in faults.items():
            log.warning("%s is left out: %s", name, fault)
        return usable

    def _by_default(self, job: Job) -> list[Card | None]:
        cards = find_cards()
        for card in cards:
            if card.is_usable and (fault := self._fault(card, job.kernel)):
                log.warning("%s is left out: %s", card.name, fault)
        usable = [card for card in cards if not self._fault(card, job.kernel)]
        if not usable:
            log.warning("no %s, so this runs on the CPU", "GPU is usable" if cards else "GPU was found")
            return [None]
        candidates = [card for card in usable if card.is_idle] or usable
        candidates.sort(
            key=lambda card: ((card.load or 0) // 20, -card.rates["float32"], -(card.free_memory >> 28))
        )
        lane = self._card_lane(candidates[0], 1)
        rows, columns, depth = map(len, job.whole)
        moved = (rows * depth + depth * columns + rows * columns) * job.kernel.panel_bytes
        seconds = max(job.kernel.step_seconds(rows, depth, columns, lane), moved / lane.link_rate)
        return [*candidates[: math.ceil(seconds / _SECONDS_WORTH_A_CARD)]]

    def _card_lane(self, card: Card, lanes: int) -> Processor:
        free = usable_card_memory(card.free_memory) // lanes
        # A share caps the card as a whole, so its lanes divide it.
        asked = _bytes(self.device_memory, card.total_memory // lanes)
        return Processor(
            card.name,
            card.model,
            min(free, asked),
            {unit: rate / lanes for unit, rate in card.rates.items()},
            card.link_rate / lanes,
            uuid=card.uuid,
            startup_seconds=0 if card.has_context else CONTEXT_SECONDS / lanes,
        )

    def _fault(self, card: Card, kernel: Kernel) -> str | None:
        if card.is_held:
            return "another process holds it exclusively"
        if not card.is_usable:
            return f"it has only {format_bytes(card.free_memory)} free"
        if card.forces_tf32 and selftest.needs_ieee(kernel):
            return selftest.FORCES_TF32
        return self.failed.get(card.name) or selftest.known_fault(card.uuid, kernel)

    def _cpu_lane(self, cores: int, lanes: int, budget: int, kernel: Kernel) -> Processor:
        found = calibrate(cores)
        rates = {unit: rate / lanes for unit, rate in found.rates.items()}
        lane = Processor("cpu", "CPU", min(budget, _bytes(self.device_memory, budget)), rates)
        return replace(
            lane, library=found.double_library if kernel.unit(lane) == "float64" else found.single_library
        )


def _bytes(budget: Budget | None, whole: int) -> int:
    assert not isinstance(budget, str)
    return whole if budget is None else budget_bytes(budget, whole)
