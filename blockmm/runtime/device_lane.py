"""What every lane does with its device, whether it computes tiles or passes over bands.

A *lane* is one pipeline of uploads, products and downloads on one device. A device may have several.

A *tile* is a rectangle of C, which is summed in *steps* along the inner dimension k. A *panel* is the part of
an operand that one step multiplies, and its *lines* are rows of A or columns of B. A *band* is a panel of
whole rows. The *kernel* is the arithmetic of a step, and a *unit* is a kind of arithmetic hardware, such as
"bf16".
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.devices.opening import open_device
from blockmm.errors import LaneOutOfMemory
from blockmm.kernels.base import Kernel
from blockmm.kernels.panels import Panel, PanelStatistics, PanelTransform, Part, stage_part
from blockmm.kernels.switches import tf32_setting
from blockmm.kernels.tensors import Arena
from blockmm.planning.machine import Processor
from blockmm.planning.memory import ALIGNMENT, Buffers, LaneMemory, headroom, usable
from blockmm.runtime.link import Link, open_link
from blockmm.runtime.monitor import forget_locals
from blockmm.runtime.timeline import Timeline
from blockmm.util.arrays import torch_dtype
from blockmm.util.dtypes import DType
from blockmm.util.geometry import SIDES, Side

Choice = TypeVar("Choice")

# Tests a device that has started. It returns the processor without any units that failed, or raises a
# `LaneFault`. It is passed in, because the test itself runs a small product on a lane.
SelfTest = Callable[[Kernel, Processor], Processor]

# A lane that could hold less than this share of what was planned would only hold the others up.
MIN_SHARE_OF_PLANNED = 1 / 256


class LaneBuffers(NamedTuple):
    """The buffers on a device that a `LaneMemory` describes."""

    accumulators: list[Buffer]  # for sums
    workspace: Buffer  # for the kernel's temporaries
    # A slot holds one panel of A or of B.
    slots: dict[Side, Iterator[Buffer]]  # each iterator gives the buffer whose last use is the oldest


class DeviceLane:
    """One lane's use of a device, which may be a GPU or the CPU.

    Its owner calls `start`, then `allocate`, then uploads panels and queues products, and in the end calls
    `release`. Nothing touches the device before `start`. That call belongs on the lane's own thread, so that
    readers and the lanes that are ready need not wait for a GPU's context.
    """

    def __init__(self, name: str, processor: Processor, timeline: Timeline, self_test: SelfTest) -> None:
        self.name = name
        self.processor = processor
        self.timeline = timeline
        self.device = open_device(processor, name, partial(timeline.lane_span, name))
        self._self_test = self_test
        self._link: Link | None = None
        self._has_started = False
        self._headroom_bytes = 0

    @property
    def link(self) -> Link:
        """The way between the host and the device, which exists from `allocate` until `release`."""
        assert self._link
        return self._link

    @property
    def is_allocated(self) -> bool:
        return self._link is not None

    def start(self, kernel: Kernel) -> None:
        """Start the device unless it has started, and make sure that it multiplies as the kernel needs."""
        if not self._has_started:
            self.device.start()
            self._has_started = True
        self.processor = self._self_test(kernel, self.processor)

    def allocate(self, choices: Iterable[tuple[Choice, LaneMemory]]) -> tuple[Choice, LaneBuffers]:
        """Allocate the first of ever smaller sets of buffers that fits, and return it with its label.

        The planned set may not fit, because a neighbour has taken memory since the plan was made.
        """
        reason = "its budget is too small"
        for choice, memory in choices:
            # A GPU whose self-test found some units missing needs more workspace than was planned.
            if memory.device_bytes > usable(self.processor.memory):
                continue
            try:
                return choice, self._allocate_all(memory)
            except LaneOutOfMemory as error:
                reason = str(error)
                forget_locals(error)
                self.release()
        raise LaneOutOfMemory(reason)

    def _allocate_all(self, memory: LaneMemory) -> LaneBuffers:
        """Allocate one set of buffers and the link, or raise `LaneOutOfMemory`."""
        device = self.device

        def allocate(buffers: Buffers) -> list[Buffer]:
            return [device.allocate(buffers.nbytes) for _ in range(buffers.number)]

        accumulators = allocate(memory.accumulators)
        workspace = device.allocate(memory.workspace + ALIGNMENT)
        slots: dict[Side, Iterator[Buffer]] = {side: cycle(allocate(memory.slots[side])) for side in SIDES}
        self._link = open_link(device, self.processor, memory)
        # Headroom stays free for the device's libraries. Scratch is set aside for the temporaries of
        # selections.
        self._headroom_bytes = headroom(memory.device_bytes)
        device.reserve(memory.scratch, self._headroom_bytes)
        return LaneBuffers(accumulators, workspace, slots)

    def allocate_if_free(self, nbytes: int) -> Buffer | None:
        """Allocate one more buffer, unless that would leave the device's libraries too little memory."""
        try:
            self.device.reserve(0, nbytes + self._headroom_bytes)
            return self.device.allocate(nbytes)
        except LaneOutOfMemory as error:
            forget_locals(error)
            return None

    def release(self) -> None:
        """Wait for all queued work, and free every buffer."""
        self._link = None
        self.device.release()

    def arena(self, buffer: Buffer) -> Arena:
        """Return an arena that cuts matrices from a buffer, with the pitch that the device needs.

        The *pitch* is the multiple to which each stored row is padded.
        """
        return Arena(buffer.memory, self.processor.traits.pitch)

    @contextmanager
    def multiplying(self, kernel: Kernel, *buffers: Buffer) -> Iterator[None]:
        """Queue the enclosed products in the kernel's precision, after all earlier work on `buffers`."""
        is_cpu = self.processor.traits.is_synchronous  # whose switches are set once for the whole run
        switches = nullcontext() if is_cpu else tf32_setting(kernel.arithmetic.precision == "tf32")
        with switches, self.device.compute.using(*buffers):
            yield

    def inspect(
        self, kernel: Kernel, panels: list[Tensor], transforms: list[PanelTransform | None]
    ) -> list[PanelStatistics]:
        """Have the kernel inspect a step's panels, and add the transforms that their operands bring.

        It finds what the upload and the check need, such as the lines' largest magnitudes. A *transform* is a
        centring, scaling or map that is left for the device to apply.
        """
        with self._staging():
            found = kernel.inspect(panels)
        return [
            statistics._replace(transform=transform) if transform else statistics
            for statistics, transform in zip(found, transforms, strict=True)
        ]

    def upload_panel(
        self, kernel: Kernel, panel: Tensor, statistics: PanelStatistics, upload_dtype: DType, slot: Buffer
    ) -> Panel:
        """Queue a panel's transfer into `slot`. A lane in host memory uses it where it lies, if it can.

        Otherwise it is *staged*: converted to `upload_dtype`, and scaled if its statistics have
        `line_scales`, as it is copied. Those scales and any transform's parameters go into the same slot.
        """
        dtype = torch_dtype(upload_dtype)
        line_scales = statistics.line_scales
        space = self.arena(slot)
        parameters = None
        if statistics.transform and (on_host := statistics.transform.parameters).size:
            parameters = self.upload_matrix(torch.from_numpy(on_host), space, slot)
        if self.link.is_zero_copy and panel.dtype == dtype and line_scales is None:
            return Panel(panel, None, statistics, parameters)

        def stage(part: Part, into: Tensor) -> None:
            with self._staging():
                stage_part(panel, statistics, part, into)

        values = space.take_like(panel, dtype)
        self.link.upload(stage, values, slot)
        if not self.link.is_zero_copy:
            self.timeline.count("bytes_uploaded", values.nbytes)
            self.timeline.model(self.name, "upload", values.nbytes / self.processor.link_rate)
        if line_scales is None:
            return Panel(values, None, statistics, parameters)
        scale_dtype = torch_dtype(kernel.arithmetic.accumulator_dtype).to_real()
        scales = self.upload_matrix(line_scales[None].to(scale_dtype), space, slot)
        return Panel(values, scales[0], statistics)

    def upload_matrix(self, on_host: Tensor, space: Arena, buffer: Buffer) -> Tensor:
        """Queue the transfer of a small matrix as it is, into `space`, which lies in `buffer`."""
        matrix = space.take(on_host.shape, on_host.dtype)
        self.link.upload(lambda part, into: into.copy_(on_host[part]), matrix, buffer)
        return matrix

    @contextmanager
    def _staging(self) -> Iterator[None]:
        """Record the enclosed work as time that the host spent preparing this lane's panels."""
        start = time.perf_counter()
        yield
        self.timeline.lane_span(self.name, "stage", start, time.perf_counter())


def lane_names(devices: Sequence[str]) -> list[str]:
    """Name each lane after its device, with a number where a device has several lanes."""
    totals = Counter(devices)
    seen: Counter[str] = Counter()
    names = []
    for device in devices:
        seen[device] += 1
        names.append(device if totals[device] == 1 else f"{device}#{seen[device]}")
    return names


def device_of_lane(name: str) -> str:
    """Return the device's part of a name that `lane_names` gave."""
    return name.partition("#")[0]
