"""Unfinished work of format version 1, which kept no receipts. Names and sizes can still be checked."""

from collections.abc import Callable

import numpy as np

from blockmm.dtypes import INT64
from blockmm.geometry import Box, ResultShape
from blockmm.storage.destination import WHOLE, ArraySpec, Destination
from blockmm.storage.journal import History, sum_key
from blockmm.storage.receipts import Receipt


def add_receipts(history: History, destination: Destination, shape: ResultShape) -> None:
    assert history.recipe
    if history.summed_depth and not history.sums:
        nbytes = Box.of(shape.sides).area * np.dtype(history.recipe["options"]["summed_in"]).itemsize
        history.sums = Receipt(sum_key(history.summed_depth), True, nbytes)
    if None in history.finished.values():
        expected = _expectation(history, destination, shape)
        history.finished = {
            box: expected(box) if own is None else own for box, own in history.finished.items()
        }


def _expectation(
    history: History, destination: Destination, shape: ResultShape
) -> Callable[[Box], list[Receipt]]:
    assert history.recipe
    assert history.chunks
    options = history.recipe["options"]
    dtype = np.dtype(options["dtype"])
    if "minimum" in options:
        # Nothing says which segments there should be. Each must hold whole entries.
        sizes = destination.scratch.sizes(
            [name for name in destination.scratch.names() if name.startswith("found-")]
        )
        segments = [
            Receipt(name, True, max(1, size - size % (16 + dtype.itemsize))) for name, size in sizes.items()
        ]
        return lambda box: segments
    if k := options.get("k"):
        ranks, chunks = ResultShape((shape.sides[0], k)), (history.chunks[0], k)
        specs = {"indices": ArraySpec(ranks, INT64, chunks), "values": ArraySpec(ranks, dtype, chunks)}
        return lambda box: [
            r for name in specs for r in destination.expected(name, specs[name], Box(box.rows, range(k)))
        ]
    spec = ArraySpec(shape, dtype, history.chunks)
    return lambda box: [
        r
        for part in ({box, box.T} if history.triangle else {box})
        for r in destination.expected(WHOLE, spec, part)
    ]
