"""Verify a result from its sink, before it is published."""

from collections.abc import Hashable

import numpy as np

from blockmm.dtypes import FLOAT64, Array
from blockmm.errors import VerificationError, log
from blockmm.geometry import Box
from blockmm.operations.freivalds import Making, check_product, name_lines
from blockmm.operations.order import Order
from blockmm.planning.storage import Storage
from blockmm.sinks.base import DenseSink, SelectionSink
from blockmm.sources.base import Source
from blockmm.sources.matrix import Matrix

_SAMPLED_ROWS = 32


class _ReadBack(Source):
    def __init__(self, sink: DenseSink, shape: tuple[int, int]) -> None:
        self.name, self.shape, self.dtype = sink.place.name, shape, sink.dtype
        self.storage = Storage("chunks", sink.chunks, sink.dtype.itemsize + sink.output.scratch_per_entry)
        self._sink = sink

    def read(self, box: Box, into: Array) -> None:
        for part in box.cut_on_grid(self._sink.chunks):
            into[part.within(box)] = self._sink.read(part)

    @property
    def identity(self) -> Hashable:
        return id(self)

    def fingerprint(self) -> None:
        return None


def verify_unpublished(order: Order, longest_sum: int, memory: int) -> None:
    job, sink = order.job, order.sink
    making = Making(
        job.kernel.accumulator_dtype, job.kernel.precision, job.kernel.strassen_levels, longest_sum
    )
    if isinstance(sink, DenseSink):
        result = Matrix(_ReadBack(sink, job.whole.box.shape))
        log.info("%r", check_product(job.a, job.b, result, order.epilogue, making, memory))
    elif isinstance(sink, SelectionSink):
        with np.errstate(all="ignore"):
            _check_sampled_rows(order, sink, making, memory)


def _check_sampled_rows(order: Order, sink: SelectionSink, making: Making, memory: int) -> None:
    """Recompute some rows in full. What was kept must be right, and nothing better may have been left."""
    job, options = order.job, order.options
    (height, depth), width = job.a.sides, job.b.sides[1]
    count = min(height, _SAMPLED_ROWS, max(1, memory // (32 * (depth + width) + 1)))
    rows = np.sort(np.random.default_rng().choice(height, count, replace=False))
    lines = np.zeros((count, depth))
    for line, row in zip(lines, rows, strict=True):
        line[:] = job.a.read(Box(range(row, row + 1), range(depth)))[0]
    scores, squares = np.zeros((count, width)), np.zeros(width)
    for box, stored in job.b.scan(max(64, min(1 << 20, memory // 128))):
        values = stored.astype(FLOAT64)
        scores[:, box.slices[1]] += lines[:, box.slices[0]] @ values
        squares[box.slices[1]] += np.einsum("ij,ij->j", values, values)

    wrong = []
    for row, line, expected in zip(map(int, rows), lines, scores, strict=True):
        slack = (
            making.relative_error * np.linalg.norm(line) * np.sqrt(squares)
            + depth * np.finfo(np.float32).tiny
        )
        columns, values = sink.row(row)
        is_left = np.ones(width, bool)
        is_left[columns] = False
        is_left[: row + 1] &= not options.get("upper")
        is_left[row : row + 1] &= not options.get("exclude_self")
        bar = options["minimum"] if "minimum" in options else values[-1]
        left = (np.abs(expected) if options.get("absolute") else expected) - slack
        is_off = ~(np.abs(values - expected[columns]) <= slack[columns]) & np.isfinite(slack[columns])
        if is_off.any() or (left[is_left] > bar).any():
            wrong.append(row)
    if wrong:
        raise VerificationError(f"{sink.place.name} is wrong in the sampled rows {name_lines(tuple(wrong))}")
