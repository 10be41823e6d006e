"""From the device to the receiver: check a finished tile, and pass it on strip by strip."""

from typing import NamedTuple

from torch import Tensor

from blockmm.devices.base import Buffer
from blockmm.geometry import Box, Tile, cut, within
from blockmm.scheduler.link import Arrival
from blockmm.scheduler.selfcheck import TileCheck
from blockmm.scheduler.shared import Equipment, Shared


class Multiplied(NamedTuple):
    """A tile whose products are all queued. Its tensors lie in `accumulator`."""

    tile: Tile
    accumulator: Buffer
    sums: Tensor
    samples: Tensor
    check: TileCheck


def drain(run: Shared, lane: Equipment, multiplied: Multiplied) -> Buffer:
    """Returns the accumulator, free again. Each strip downloads while the one before it is stored."""
    tile, accumulator, sums, samples, check = multiplied
    name = lane.seat.name
    lane.device.attach()
    (found,) = lane.link.download(lambda: (samples,), accumulator)()
    error = check.compare(found, name)

    def download(strip: Box) -> Arrival:
        rows = sums[within(strip.rows, tile.rows)]
        return lane.link.download(lambda: run.job.selection.select(rows, strip), accumulator)

    strips = [Box(rows, tile.columns) for rows in cut(tile.rows, lane.seat.shape.strip_rows)]
    arrival = download(strips[0])
    for strip, following in zip(strips, [*strips[1:], None], strict=True):
        run.monitor.check()
        parts = arrival()
        if following:
            del arrival  # it may hold a selection on the device
            arrival = download(following)
        with run.timeline.host_span("write", f"{name} write"):
            run.receiver.put(strip, tile.depth, parts)
            if not following:
                run.receiver.commit(tile)
    run.timeline.tile_done(name, error)
    run.dealer.finish(lane.seat, tile)
    return accumulator
