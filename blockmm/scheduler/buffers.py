"""A lane's buffers, allocated once, and the movement of tensors between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from torch import Tensor

from blockmm.devices.base import Buffer, Device
from blockmm.kernels.tensors import Arena
from blockmm.planning.memory import ALIGNMENT, LaneMemory
from blockmm.planning.plan import SIDES, Side


@dataclass
class LaneBuffers:
    accumulators: list[Buffer]
    workspace: Buffer
    # Each ring gives the buffer whose last use is the oldest.
    slots: dict[Side, Iterator[Buffer]]
    staging: dict[Side, Iterator[Buffer]]
    outboxes: Iterator[Buffer]

    @classmethod
    def allocate(cls, device: Device, memory: LaneMemory) -> "LaneBuffers":
        def on_device(count: int, nbytes: int) -> list[Buffer]:
            return [device.allocate(nbytes) for _ in range(count)]

        def on_host(count: int, nbytes: int) -> Iterator[Buffer]:
            return cycle([device.allocate_on_host(nbytes) for _ in range(count)])

        return cls(
            accumulators=on_device(*memory.accumulators),
            workspace=device.allocate(memory.workspace + ALIGNMENT),
            slots={side: cycle(on_device(*memory.slots[side])) for side in SIDES},
            staging={side: on_host(*memory.staging[side]) for side in SIDES},
            outboxes=on_host(*memory.outboxes),
        )


def transfer(tensors: Sequence[Tensor], into: Buffer) -> list[Tensor]:
    """Queue copies into a buffer. Both ends are dense and alike, so each is one asynchronous transfer."""
    space = Arena(into.memory)
    return [space.take_like(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
