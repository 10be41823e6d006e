"""What all the lanes of a run have in common, and what the parts of one lane do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from blockmm.devices.base import Buffer, Device
from blockmm.planning.machine import Processor
from blockmm.planning.plan import Plan, Side
from blockmm.scheduler.blocks import BlockMap
from blockmm.scheduler.cache import HostCache
from blockmm.scheduler.dealer import Dealer, Seat
from blockmm.scheduler.job import Job, Receiver
from blockmm.scheduler.link import Link
from blockmm.scheduler.monitor import Monitor
from blockmm.scheduler.timeline import Timeline


@dataclass(frozen=True)
class Shared:
    job: Job
    plan: Plan
    receiver: Receiver
    dealer: Dealer
    blocks: BlockMap
    cache: HostCache
    monitor: Monitor
    timeline: Timeline
    # Tries a device that has started. Gives it as it is to be used, or raises a `LaneFault`.
    admit: Callable[[Processor], Processor]


@dataclass(frozen=True)
class Equipment:
    seat: Seat
    processor: Processor
    device: Device
    link: Link
    accumulators: list[Buffer]
    workspace: Buffer
    slots: dict[Side, Iterator[Buffer]]  # each gives the buffer whose last use is the oldest
