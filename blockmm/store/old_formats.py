"""Unfinished work of format version 1, which kept no receipts. Names and sizes can still be checked."""

from collections.abc import Callable

import numpy as np

from blockmm.store.destination import WHOLE, ArraySpec, Destination
from blockmm.store.journal import History, sum_key
from blockmm.store.manifest import ManifestEntry
from blockmm.util.dtypes import INT64
from blockmm.util.geometry import Box, ResultShape


def add_manifest(history: History, destination: Destination, shape: ResultShape) -> None:
    assert history.job_key
    if history.summed_depth and not history.sums:
        nbytes = Box.of(shape.sides).area * np.dtype(history.job_key["options"]["summed_in"]).itemsize
        history.sums = ManifestEntry(sum_key(history.summed_depth), True, nbytes)
    if None in history.finished.values():
        expected = _expectation(history, destination, shape)
        history.finished = {
            box: expected(box) if own is None else own for box, own in history.finished.items()
        }


def _expectation(
    history: History, destination: Destination, shape: ResultShape
) -> Callable[[Box], list[ManifestEntry]]:
    assert history.job_key
    assert history.chunks
    options = history.job_key["options"]
    dtype = np.dtype(options["dtype"])
    if "minimum" in options:
        # Nothing says which segments there should be. Each must hold whole entries.
        sizes = destination.scratch.sizes(
            [name for name in destination.scratch.names() if name.startswith("found-")]
        )
        segments = [
            ManifestEntry(name, True, max(1, size - size % (16 + dtype.itemsize)))
            for name, size in sizes.items()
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
