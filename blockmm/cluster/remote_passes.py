"""Passes on a cluster. Each worker keeps its share of the rows, and the client adds up their sums.

A *pass* multiplies one large matrix A by a thin *block* of vectors: "forward" is A @ block, "backward" is Aᵀ
@ block, and "gram" is Aᴴ @ A @ block. Workers keep *bands* of whole rows of A in memory between passes.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from blockmm.cluster import worker
from blockmm.kernels.band import Direction
from blockmm.matrix.matrix import Matrix
from blockmm.planning.pass_plan import PassPlan
from blockmm.product import Product
from blockmm.runtime.base import Heartbeat, Passes
from blockmm.runtime.timeline import Timeline
from blockmm.util.dtypes import Array
from blockmm.util.geometry import ceil_div, cut, within

Task = tuple[Any, ...]  # a function of `worker`, and all its arguments but the first


@dataclass
class ClusterPasses(Passes):
    """Runs each pass as one task for each worker."""

    plan: PassPlan  # for one share of the rows, on the worker with the least memory
    worker_count: int
    prepare: Callable[[], Product]  # returns the product with its operands ready to be read
    # Runs tasks on the workers, and yields their values in the order of the tasks.
    run_in_order: Callable[[Iterable[Task], Heartbeat], Iterator[Any]]
    release: Callable[[], None]  # has the workers drop their bands
    timeline: Timeline

    @cached_property
    def _product(self) -> Product:
        return self.prepare()

    @property
    def matrix(self) -> Matrix:
        return self._product.a

    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
        sums_squares: bool = False,
    ) -> Array:
        region = self._product.region
        keeps = rows is None  # Only a pass over all the rows is likely to be repeated.
        wanted = region.rows if rows is None else rows

        def task(share: range) -> Task:
            # Only in a backward pass does the block have a row for each row of A.
            share_of_block = block[within(share, wanted)] if direction == "backward" else block
            pickled = pickle.dumps(replace(self._product, region=region._replace(rows=share)))
            return (
                worker.run_pass,
                pickled,
                share,
                direction,
                share_of_block,
                keeps,
                sums_squares,
                self.timeline.keeps_spans,
            )

        shares = cut(wanted, ceil_div(len(wanted), self.worker_count))
        parts: list[Array] = []
        for name, tally, part in self.run_in_order(map(task, shares), heartbeat):
            self.timeline.tally.absorb(tally, f"worker {name} ")
            # The parts of a forward pass are rows of the result. Those of any other pass add up to it.
            if direction == "forward" or not parts:
                parts.append(part)
            else:
                parts[0] = parts[0] + part
        return np.vstack(parts)

    def close(self) -> None:
        self.release()
