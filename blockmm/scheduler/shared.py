"""What all the lanes of a run have in common, and what the parts of one lane do."""

from dataclasses import dataclass

from blockmm.devices.base import Device
from blockmm.planning.machine import Processor
from blockmm.planning.plan import Plan
from blockmm.scheduler.blocks import BlockMap
from blockmm.scheduler.buffers import LaneBuffers
from blockmm.scheduler.cache import HostCache
from blockmm.scheduler.dealer import Dealer, Seat
from blockmm.scheduler.job import Job, Receiver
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


@dataclass(frozen=True)
class Equipment:
    seat: Seat
    processor: Processor
    device: Device
    buffers: LaneBuffers
