"""From the device to the receiver: check a finished tile, and pass it on strip by strip."""

from collections.abc import Callable, Sequence

from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.dtypes import Array
from blockmm.geometry import Box, Tile, cut, within
from blockmm.scheduler.buffers import transfer
from blockmm.scheduler.selfcheck import TileCheck
from blockmm.scheduler.shared import Equipment, Shared

Arrival = Callable[[], tuple[Array, ...]]


def drain(run: Shared, lane: Equipment, tile: Tile, accumulator: Buffer, check: TileCheck) -> Buffer:
    """Returns the accumulator, free again. Each strip downloads while the one before it is stored."""
    name = lane.seat.name
    lane.device.attach()
    values = run.job.kernel.sums_in(accumulator.memory, tile.box.shape)
    (samples,) = _download(lane, accumulator, lambda: (values[check.positions].contiguous(),))()
    error = check.compare(samples, name)

    def download(strip: Box) -> Arrival:
        sums = values[within(strip.rows, tile.rows)]
        return _download(lane, accumulator, lambda: run.job.selection.select(sums, strip))

    strips = [Box(rows, tile.columns) for rows in cut(tile.rows, lane.seat.shape.strip_rows)]
    arrival = download(strips[0])
    for strip, following in zip(strips, [*strips[1:], None], strict=True):
        run.monitor.check()
        parts = arrival()
        if following:
            arrival = download(following)
        with run.timeline.host_span("write", f"{name} write"):
            run.receiver.put(strip, tile.depth, parts)
            if not following:
                run.receiver.commit(tile)
    run.timeline.tile_done(name, error)
    run.dealer.finish(lane.seat, tile)
    return accumulator


def _download(lane: Equipment, accumulator: Buffer, select: Callable[[], Sequence[Tensor]]) -> Arrival:
    """Queue a selection and its transfer. The function returned waits for them."""
    outbox = next(lane.buffers.outboxes)
    with lane.device.download.using(accumulator, outbox):
        tensors = select() if lane.processor.on_host else transfer(select(), outbox)

    def arrival() -> tuple[Array, ...]:
        outbox.for_host()
        return tuple(tensor.numpy() for tensor in tensors)

    return arrival
